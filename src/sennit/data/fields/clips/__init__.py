"""The video and audio fields."""
