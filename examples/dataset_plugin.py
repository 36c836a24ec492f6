"""A file format and a field of your own. The format has lines such as `__label__spam Buy now!`.

sennit train CONFIG plugins=examples/dataset_plugin.py data.train.type=fasttext data.fields.shouting.column=text
"""

from pathlib import Path

import sennit
from sennit.data import FileSource, Row


@sennit.register("fasttext")
class FastText(FileSource):
    def parse(self, file):
        with Path(file).open(encoding="utf-8") as lines:
            for number, line in enumerate(lines, 1):
                label, _, text = line.strip().partition(" ")
                if label.startswith("__label__"):
                    yield Row({"label": label.removeprefix("__label__"), "text": text}, number)
                else:
                    yield Row(sennit.BadSample("label-absent", "the line has no label.", "add __label__NAME."), number)


@sennit.register("shouting")
class Shouting(sennit.Field):
    """The shares of capitals and of exclamation marks in a text."""

    def load(self, sample):
        text = sample[self.columns()[0]] or " "
        return [sum(map(str.isupper, text)) / len(text), text.count("!") / len(text)]
