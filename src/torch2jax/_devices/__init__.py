"""Runs torch code on the device and the stream that XLA chose."""
