"""Tables in and out, and output that is either whole or absent."""
