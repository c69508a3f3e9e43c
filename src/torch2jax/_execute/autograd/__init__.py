"""Derivatives, by torch's autograd."""
