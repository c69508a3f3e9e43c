"""Frozen data that says what is computed. Nothing here runs the user's code."""
