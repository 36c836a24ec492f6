"""Reads the whole config, and builds its parts in order: settings, data, task and model."""
