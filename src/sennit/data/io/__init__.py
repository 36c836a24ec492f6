"""Bytes from disks, URLs and cells, and pickles that run no code."""
