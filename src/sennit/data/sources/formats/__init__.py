"""A source for each file format."""
