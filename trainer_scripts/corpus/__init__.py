"""From files to blocks: finding the documents, reading them, the held-out split and prepared data."""
