"""Configs shipped with sennit, run by name."""
