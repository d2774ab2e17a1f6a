"""A model on disk: loading, saving, its card, uploading, exporting and verifying."""
