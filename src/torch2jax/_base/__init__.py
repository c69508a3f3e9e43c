"""Trees, dtypes, conversions and options. Nothing here knows of a wrapped function."""
