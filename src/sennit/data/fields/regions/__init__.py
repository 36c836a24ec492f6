"""The field of a detector's region features, and the files that they come in."""
