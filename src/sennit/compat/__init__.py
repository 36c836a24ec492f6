"""Adapters that keep what was written for, or stored by, an earlier release working."""
