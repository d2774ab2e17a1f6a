"""`shrink`: a smaller model that gives the answers of a larger one."""
