"""HTTP in front of `inference/`."""
