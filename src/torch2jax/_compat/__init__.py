"""Every use of JAX's and torch's private API, and every difference between their releases."""
