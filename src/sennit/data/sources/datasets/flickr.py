"""The caption files of Flickr8k and Flickr30k."""

import re
from collections.abc import Iterator

from sennit.config.settings import LocalPath
from sennit.data.io import text as text_io
from sennit.data.sources.datasets.base import Layout, LayoutSettings
from sennit.data.sources.formats import decoding
from sennit.data.sources.table import Guess, Row
from sennit.errors import BadSample, Finding, quote
from sennit.files import display


class FlickrSource(Layout):
    """Reads lines of `name.jpg#0<TAB>caption`."""

    class Settings(LayoutSettings):
        names: LocalPath | None = None
        """A list of image names, one on each line, that makes up a split."""

    settings: Settings
    usual_folders = (*Layout.usual_folders, "Images", "Flicker8k_Dataset", "../Flicker8k_Dataset", "flickr30k-images")

    def also_reads(self) -> list[str]:
        return [self.settings.names] if self.settings.names else []

    def parse(self, file: str) -> Iterator[Row | Finding | Guess]:
        wanted, captioned = None, set()
        if self.settings.names:
            with decoding.open_text(self.settings.names, None) as (text, _):
                wanted = {line.strip() for line in text}
        with decoding.open_text(file, self.settings.encoding) as (text, findings):
            yield from findings
            for number, line in text_io.lines(text, file):
                if parts := re.fullmatch(r"(.+?)#\d+\t(.*)", line.strip("\r\n")):
                    if wanted is None or parts[1] in wanted:
                        captioned.add(parts[1])
                        yield Row(text_io.undecoded(line) or {"image": parts[1], "text": parts[2]}, number)
                elif line.strip():
                    fix = "write it as name.jpg#0, a tab, and the caption."
                    yield Row(BadSample("row-type", f"the line is {quote(line.strip())}.", fix), number)
        if self.settings.names and wanted and len(self.files) == 1 and (absent := sorted(wanted - captioned - {""})):
            message, fix = f"{quote(absent[0])} has no caption in {display(file)}.", "add one, or remove the name."
            yield Finding("join-orphan", "warning", message, fix, display(self.settings.names), None, len(absent))
