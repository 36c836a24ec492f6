"""The version of each kind of cache entry, which enters every key of that kind.

No source code of sennit enters a key, so an upgrade keeps every entry whose version is the same. The price is a rule:

    Raise a kind's number in any change after which the same key could give other content, or after which
    the old files could not be read. Raise the kinds that are computed from it too. Never lower a number.

A mended parser raises `index`. Another resampling filter raises `pixels`, `features` and `embeddings`. A check that
rejects more rows raises `survey`, which remembers the rows that passed. Moved code and speed-ups raise nothing.
Entries of an earlier version are never read again, and are the first to go when the cache is full.
"""

from typing import Literal

from sennit.hashing import digest

Kind = Literal["index", "survey", "tokenizer", "pixels", "features", "embeddings", "reference", "ensemble", "sheet"]

VERSIONS: dict[Kind, int] = {
    "index": 1,  # A source's parsed rows, with the findings of its parser.
    "survey": 5,  # What is worked out from all rows: labels, lengths, views, held-out shares and checks.
    "tokenizer": 1,  # A tokenizer's files, with its repairs.
    "pixels": 1,  # Decoded and resized images.
    "features": 1,  # A frozen encoder's outputs, which also depend on how its field loads a row.
    "embeddings": 1,  # The rows of a catalogue under one model. They depend on its field too.
    "reference": 1,  # The scores of rows under the model that a run started from.
    "ensemble": 1,  # The members of an ensemble, fitted to one matrix of inputs.
    "sheet": 1,  # The pictures that `show` draws.
}
KINDS = tuple(VERSIONS)


def versioned(kind: Kind, key: str) -> str:
    """Returns the name of the entry for `key` under the kind's present version."""
    return digest(VERSIONS[kind], key)
