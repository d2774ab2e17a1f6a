"""Training for a task on labelled rows."""
