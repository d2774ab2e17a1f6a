"""The benchmark of servers."""
