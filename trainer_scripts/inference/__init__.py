"""Models that are loaded once and called often."""
