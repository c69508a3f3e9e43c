"""What users call: `torch2jax()`, and the specialisations that a wrapped function keeps."""
