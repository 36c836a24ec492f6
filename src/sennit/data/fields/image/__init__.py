"""The image field: decoding, resizing and augmenting pictures."""
