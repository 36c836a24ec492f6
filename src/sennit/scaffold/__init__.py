"""`sennit init` looks at some data, and writes a short config for it."""

from sennit.scaffold.writing import init, write_config

__all__ = ["init", "write_config"]
