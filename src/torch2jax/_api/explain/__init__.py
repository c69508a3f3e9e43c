"""`explain`: a report on each torch call in a JAX function."""
