"""Runs transformers on real tokens alone, where that is proved to change nothing."""
