"""What the tasks are built from: their base class, reading rows, encoding texts, labels and metrics."""
