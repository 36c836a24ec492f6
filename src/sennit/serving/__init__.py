"""`sennit serve`: a trained model behind an HTTP API and one page."""

from sennit.serving.server import serve

__all__ = ["serve"]
