"""The member that a hard or symbolic link in a tar file stands for. A link is never followed out of its archive."""

import posixpath
import shutil
import tarfile
import tempfile
from bisect import bisect_left
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager

from sennit.data.io import storage

_MOST_HOPS = 40
"""As in Linux. A longer chain is taken for a loop."""


def is_link(member: tarfile.TarInfo) -> bool:
    return member.islnk() or member.issym()


class Links:
    """Follows the links of an archive that can seek."""

    def __init__(self, archive: tarfile.TarFile) -> None:
        self.archive = archive
        self._by_name: dict[str, list[tarfile.TarInfo]] = defaultdict(list)
        for member in archive.getmembers():
            self._by_name[posixpath.normpath(member.name)].append(member)

    def target(self, link: tarfile.TarInfo) -> tarfile.TarInfo | None:
        """Returns the regular file at the end of a chain of links, if there is one."""
        member = link
        for _ in range(_MOST_HOPS):
            if not is_link(member):
                return member if member.isfile() else None
            folder = posixpath.dirname(member.name) if member.issym() else ""
            named = self._by_name.get(posixpath.normpath(posixpath.join(folder, member.linkname)), [])
            # Unpacking gives a hard link the file that has the name at that moment, and a symbolic link the last one.
            count = bisect_left(named, member.offset, key=lambda other: other.offset) if member.islnk() else 0
            if not named:
                return None
            member = named[count - 1]
        return None


@contextmanager
def links_of_zipped(file: str) -> Iterator[Links]:
    """A link may point far back or ahead, where gzip cannot seek, so the archive is unzipped to a temporary file."""
    with tempfile.TemporaryFile() as copy:
        with storage.opened(file) as unzipped:
            shutil.copyfileobj(unzipped, copy)
        copy.seek(0)
        with tarfile.open(fileobj=copy, mode="r:") as archive:
            yield Links(archive)
