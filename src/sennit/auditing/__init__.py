"""Finds the rows whose labels look wrong."""

from sennit.auditing.ranking import audit

__all__ = ["audit"]
