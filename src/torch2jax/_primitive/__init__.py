"""The JAX primitive: its rules, its sharding and its lowering."""
