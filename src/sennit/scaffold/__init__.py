"""`sennit init` looks at some data, and writes a short config for it."""

from sennit.scaffold.writing import write_config

__all__ = ["write_config"]
