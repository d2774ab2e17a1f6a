"""Choosing the rows to label and the labels to check, from frozen vectors. Read review.py first. No torch."""
