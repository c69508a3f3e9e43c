"""What torch code runs under: its generators, substitute kernels, output buffers and locks."""
