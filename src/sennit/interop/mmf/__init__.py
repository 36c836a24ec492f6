"""Reads the checkpoints and configs of MMF, without MMF."""
