"""The part of a long text that gives the tokens which are kept.

Tokenising takes about a second and 130 MB for each MB of text, so a text is cut first. A tokenizer may read the end of
a cut text otherwise than the whole, so a cut is taken only where it is shown to leave the kept tokens alone.
"""

from collections.abc import Iterator
from typing import Literal, NamedTuple

import tokenizers

Side = Literal["left", "right"]
"""Where a text loses tokens, as transformers' `truncation_side`."""

_CHARACTERS_PER_TOKEN = 6
_MARGIN = 256
"""Characters. Longer than a token of a vocabulary, and than the longest word that WordPiece spells out."""
_OTHER_CUTS = (1, 2, 3, 5, 131)
_CHUNK = 1 << 16
_PROBES, _PROBE_SIZE = 32, 1024


class _Cut(NamedTuple):
    """Slices a text from the end that is kept."""

    side: Side

    def take(self, text: str, size: int) -> str:
        return text[:size] if self.side == "right" else text[max(0, len(text) - size) :]

    def drop(self, text: str, size: int) -> str:
        return text[size:] if self.side == "right" else text[: max(0, len(text) - size)]

    def join(self, *parts: str) -> str:
        return "".join(parts if self.side == "right" else reversed(parts))

    def strip(self, text: str, characters: str) -> str:
        return text.lstrip(characters) if self.side == "right" else text.rstrip(characters)


class _Tokens(NamedTuple):
    """In order from the end that is kept, from which `spans` count their characters too."""

    ids: list[int]
    words: list[int | None]
    spans: list[tuple[int, int]]


def _tokenise(backend: tokenizers.Tokenizer, text: str, cut: _Cut) -> _Tokens:
    encoding = backend.encode(text, add_special_tokens=False)
    if cut.side == "right":
        return _Tokens(encoding.ids, encoding.word_ids, encoding.offsets)
    spans = [(len(text) - end, len(text) - start) for start, end in reversed(encoding.offsets)]
    return _Tokens(encoding.ids[::-1], encoding.word_ids[::-1], spans)


def excerpt(
    backend: tokenizers.Tokenizer, text: str, tokens: int, side: Side = "right", contiguous: bool = False
) -> str:
    """Returns a text with the same first `tokens` tokens, or last for `side="left"`, and with more if `text` has more.

    `backend` must not truncate. Unless `contiguous`, long stretches that give at most one token are shortened too.
    """
    cut, size = _Cut(side), _CHARACTERS_PER_TOKEN * tokens + 2 * _MARGIN
    while 2 * size < len(text):
        window = cut.take(text, size)
        found = _tokenise(backend, window, cut)
        if len(found.ids) > tokens and found.spans[tokens][1] < size - _MARGIN:
            if _has_a_word_between(window, found, tokens, cut):
                return window
            others = (cut.take(text, size + extra) for extra in _OTHER_CUTS)
            if all(_tokenise(backend, other, cut).ids[:tokens] == found.ids[:tokens] for other in others):
                return window
        condensed = None if contiguous else _condensed(backend, text, window, found, cut)
        if condensed is None or size < _CHUNK:
            size *= 2
        text = condensed or text
    return text


def _has_a_word_between(window: str, found: _Tokens, tokens: int, cut: _Cut) -> bool:
    """Tells whether a whole word stands between the kept tokens and the cut. No token reaches across words."""
    if len(set(found.words[tokens:])) < 3:
        return False
    # Words are found from the left, so a cut there shifts them up to the next space, as it does groups of digits.
    return cut.side == "right" or len(cut.drop(window, found.spans[tokens][1]).split(maxsplit=2)) == 3


def _condensed(backend: tokenizers.Tokenizer, text: str, window: str, found: _Tokens, cut: _Cut) -> str | None:
    """Drops the middle of the blank space, or of the one unknown word, that fills the window's far half."""
    # A tokenizer may mark the cut with a token of its own, so the last few characters are not looked at.
    start = max((edge for span in found.spans for edge in span if edge < len(window) - 8), default=0)
    if len(window) - start < max(len(window) // 2, 4 * _MARGIN):
        return None
    kept = cut.take(window, start + _MARGIN)
    alphabet = "".join(sorted(set(cut.drop(window, start + _MARGIN))))
    if len(alphabet) > _MARGIN or _spells_an_added_token(backend, alphabet):
        alphabet = ""
    shorter = cut.join(kept, alphabet, cut.drop(window, len(window) - _MARGIN))
    # With a letter after it, since some tokenizers drop blank space only at the end of a text.
    if _tokenise(backend, cut.join(shorter, "a"), cut).ids != _tokenise(backend, cut.join(window, "a"), cut).ids:
        return None
    following = len(cut.strip(cut.drop(text, len(window)), alphabet))
    return cut.join(kept, alphabet, cut.drop(text, len(text) - following - _MARGIN))


def _spells_an_added_token(backend: tokenizers.Tokenizer, alphabet: str) -> bool:
    letters = set(alphabet.lower())
    return any(letters.issuperset(token.content.lower()) for token in backend.get_added_tokens_decoder().values())


def pair_excerpts(
    backend: tokenizers.Tokenizer, first: str, second: str, max_length: int, side: Side = "right"
) -> tuple[str, str]:
    """Returns two texts that truncate to the same `max_length` tokens as these, in linear time."""
    texts = [first, second]
    parts = [excerpt(backend, text, max_length, side) for text in texts]
    room = max_length - backend.num_special_tokens_to_add(is_pair=True)
    if parts == texts or room % 2 == 0:
        return parts[0], parts[1]
    counts = [_count(backend, part) for part in parts]
    if min(counts) > max_length:
        # Each side gets half of the room, and the odd token goes to the one that was longer, so it must stay longer.
        longer = 0 if _has_more_tokens(backend, first, second) else 1
        if counts[longer] <= counts[1 - longer]:
            parts[longer] = excerpt(backend, texts[longer], counts[1 - longer], side)
    return parts[0], parts[1]


def _has_more_tokens(backend: tokenizers.Tokenizer, first: str, second: str) -> bool:
    if first == second:
        return False
    estimates = estimate_tokens(backend, first), estimate_tokens(backend, second)
    if max(estimates) > 1.5 * min(estimates):
        return estimates[0] > estimates[1]
    return sum(_chunk_counts(backend, first)) > sum(_chunk_counts(backend, second))


def _chunk_counts(backend: tokenizers.Tokenizer, text: str) -> Iterator[int]:
    """Returns how many tokens each chunk adds to the text before it, so that a word on the border counts once."""
    for start in range(0, len(text), _CHUNK):
        before = text[max(0, start - _MARGIN) : start]
        yield _count(backend, before + text[start : start + _CHUNK]) - _count(backend, before)


def estimate_tokens(backend: tokenizers.Tokenizer, text: str) -> int:
    """Counts tokens but for special ones: exactly up to 65,536 characters, and beyond that from spread probes."""
    if len(text) <= _CHUNK:
        return _count(backend, text)
    starts = range(0, len(text) - _PROBE_SIZE, len(text) // _PROBES)
    found = sum(_count(backend, text[start : start + _PROBE_SIZE]) for start in starts)
    return round(found * len(text) / (len(starts) * _PROBE_SIZE))


def _count(backend: tokenizers.Tokenizer, text: str) -> int:
    return len(backend.encode_batch_fast([text], add_special_tokens=False)[0])
