"""Turns torch code, its autograd included, into JAX operations that XLA can fuse."""
