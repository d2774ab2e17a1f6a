"""One reader and one writer for each format of rows."""
