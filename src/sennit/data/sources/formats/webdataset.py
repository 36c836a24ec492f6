"""WebDataset shards. The index holds where each member lies, so shards shuffle and resume like any other source."""

from collections.abc import Iterator
from functools import cached_property

from sennit.config.settings import is_url
from sennit.data import cache
from sennit.data.io import storage
from sennit.data.sampling.blocks import Blocks
from sennit.data.sources.base import SourceSettings
from sennit.data.sources.files import FileSource
from sennit.data.sources.formats import tar_samples
from sennit.data.sources.formats.shard_index import RUN
from sennit.data.sources.formats.shard_table import ShardTable
from sennit.data.sources.table import Row, Summary, Table
from sennit.errors import Finding
from sennit.hashing import digest


class WebDatasetSource(FileSource):
    """Gives a column for each extension, and `image`, `video`, `audio`, `text` and `label` for the usual ones."""

    class Settings(SourceSettings):
        keep_text: bool | None = None
        """Copy captions and JSON into the index, to spare a read for each. Unless stated, it does so for URLs."""

    settings: Settings

    def accepts(self, file: str) -> bool:
        return file.lower().endswith((".tar", ".tar.gz", ".tgz"))

    @property
    def must_stream(self) -> bool:  # type: ignore[override]
        with storage.opened(self.files[0], unzip=False) as binary:
            return storage.is_gzip(binary)

    def parse(self, file: str) -> Iterator[Row | Finding]:
        return tar_samples.rows(file)

    @cached_property
    def table(self) -> Table | ShardTable:  # type: ignore[override]
        if type(self).parse is not WebDatasetSource.parse:  # A plugin's records cannot be made from offsets.
            return super().table
        stated = getattr(self.settings, "keep_text", None)  # A plugin may have Settings of its own.
        return ShardTable(self.files, is_url(self.files[0]) if stated is None else stated, self.name)

    @cached_property
    def blocks(self) -> Blocks:  # type: ignore[override]
        return Blocks(self.table.file_starts, len(self), RUN)

    def fingerprint_in(self, version: int) -> str:
        """Format 1 stored one hash over the rows of all shards, which takes another pass over them."""
        if version > 1 or len(self.files) == 1 or isinstance(self.table, Table):
            return self.fingerprint
        return cache.value(digest(self.fingerprint, "format 1"), self._hash_of_all_rows)

    def _hash_of_all_rows(self) -> str:
        summary = Summary()
        for _, row in self._numbered_rows():
            if isinstance(row, Row):
                summary.add(row)
        return summary.content
