"""From documents to blocks: reading, the held-out split and packing."""
