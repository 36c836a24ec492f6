"""Many runs of one config in one folder: a grid, or a search."""

from sennit.sweeping.running import Sweep, sweep

__all__ = ["Sweep", "sweep"]
