"""Short programs over the public API."""
