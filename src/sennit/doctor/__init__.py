"""Runs the real data through the real model before step one, and says what is wrong, where, and how to fix it."""

from sennit.doctor.examining import examine
from sennit.doctor.report import Report
from sennit.doctor.user_loop.checkup import checkup

__all__ = ["Report", "checkup", "examine"]
