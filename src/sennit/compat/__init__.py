"""Keeps the plugins, programs and stored weights of the first release working."""
