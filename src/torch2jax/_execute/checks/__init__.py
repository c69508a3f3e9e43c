"""Searches for derivatives and state that would be wrong without any error from torch."""
