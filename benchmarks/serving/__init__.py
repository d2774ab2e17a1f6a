"""The race of servers."""
