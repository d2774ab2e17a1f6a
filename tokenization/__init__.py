"""Strings in, token ids out. This package opens no file of a user's text, and has no public names."""

__all__: list[str] = []
