"""Masked language modelling from raw text: a plan, its data, its model and its loss."""
