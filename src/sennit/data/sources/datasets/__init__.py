"""Sources for the annotation layouts of well-known data sets."""
