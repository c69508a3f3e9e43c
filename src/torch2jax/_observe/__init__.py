"""Learns what a function does, from one watched run and from a scan of its closure."""
