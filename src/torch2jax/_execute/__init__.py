"""Evaluates programs with torch. This runs on XLA's threads, once for each call."""
