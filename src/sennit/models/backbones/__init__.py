"""The built-in backbones, which turn a batch into states."""
