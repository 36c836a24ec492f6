"""The folder of things that can be made again: safe to delete, to share between processes, and to kill a writer of.

An entry is a folder named by a hash of all that determines its content, and of the version of its kind.
An entry can go at any moment: a reader must hold what it needs of it, in memory or as an open file.
"""

from sennit.data.cache.building import array, folder, opened, value
from sennit.data.cache.folders import clear, damaged, entries, last_sheet, limit, root, sheets, trim
from sennit.data.cache.versions import KINDS

__all__ = [
    "KINDS",
    "array",
    "clear",
    "damaged",
    "entries",
    "folder",
    "last_sheet",
    "limit",
    "opened",
    "root",
    "sheets",
    "trim",
    "value",
]
