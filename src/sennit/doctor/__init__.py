"""Runs the real data through the real model before step one, and says what is wrong, where, and how to fix it."""

from sennit.doctor.examination import examine
from sennit.doctor.own_loop import checkup
from sennit.doctor.report import Report

__all__ = ["Report", "checkup", "examine"]
