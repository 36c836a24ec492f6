"""Rows by number from files as they are, a module for each format."""
