"""Splits a text into words as the COCO caption benchmark does, so that scores can stand beside published ones.

That benchmark runs Stanford's Penn Treebank tokenizer, lowers the case, and drops sentence punctuation. This follows it
for ordinary English. Each character of a script that is written without spaces counts as a word.
"""

import re
import unicodedata

_UNSPACED = "\u0e00-\u0eff\u3040-\u30ff\u3400-\u4dbf\u4e00-\u9fff\uf900-\ufaff"
"""Thai, Lao, kana and Han."""
_MARKS = "\u0300-\u036f\u0591-\u05c7\u064b-\u065f\u0900-\u0963\u0966-\u0dff"
"""Accents and vowel signs, which `\\w` does not take for letters."""
_LETTERS = rf"(?:[^\W{_UNSPACED}]|[{_MARKS}])+"
_WORD = re.compile(
    rf"""
    (?:mrs?|ms|dr|st|jr|vs|etc)\.        # An abbreviation keeps its full stop.
    | (?:[a-z]\.){{2,}}
    | n't\b | '(?:s|m|d|re|ve|ll)\b
    | \d+(?:[.,:]\d+)+
    | {_LETTERS}(?:(?:[-/&]|'(?=[a-z]{{2}})){_LETTERS})*
    | \S
    """,
    re.VERBOSE,
)
_CONTRACTION = re.compile(r"(?<=\w)(n't|'(?:s|m|d|re|ve|ll)|(?<=\bcan)not)\b")
_DROPPED = frozenset("'\"`.?!,:;-\u2013\u2014\u2026\u201c\u201d\u2018\u3001\u3002\u0964\u060c\u061f")


def words(text: str) -> list[str]:
    text = unicodedata.normalize("NFKC", text).lower().replace("\u2019", "'")
    return [word for word in _WORD.findall(_CONTRACTION.sub(r" \1", text)) if word not in _DROPPED]
