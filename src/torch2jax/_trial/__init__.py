"""Finds the types of a function's results while JAX traces it, usually by a trial run."""
