"""Splits English and Chinese prose into sentences."""

import html
import re

_MARKUP = re.compile(r"</?(?:i|b|u|em|strong|span|a|font)\b[^<>]{0,300}>", re.IGNORECASE)
_BREAKS = re.compile(r"(?:<(?:br|/?p|/?div|hr|/?li)\s*/?>\s*)+|\n\s*\n", re.IGNORECASE)
# A run of marks is tried from its start alone, or a long one would cost its square.
_ENDS = re.compile(
    r"""[。！？]+[”’」』）"']*\s*"""
    r"|(?<![!?])[!?]++(?=[\u4e00-\u9fff])"
    r"""|(?<![.!?…])(?P<stop>[.!?…]++)["'”’)\]]*+\s+"""
)
_ITEM_NUMBER = re.compile(r"\d{1,2}")
_LAST_WORD = re.compile(r"[\w.]+$")
_TITLES = re.compile("mrs?|ms|dr|prof|st|sr|jr|vs|mt|lt|col|gen|capt|sgt|rev|sen|cf", re.IGNORECASE)
_BEFORE_NUMBERS = re.compile("no|vol|fig|pp?|approx|ca|jan|feb|aug|sept?|oct|nov|dec", re.IGNORECASE)


def split(text: str) -> tuple[str, ...]:
    sentences = []
    for paragraph in _BREAKS.split(_MARKUP.sub("", text)):
        paragraph = html.unescape(paragraph) if "&" in paragraph and ";" in paragraph else paragraph
        has_capitals, start = paragraph != paragraph.lower(), len(paragraph) - len(paragraph.lstrip())
        for end in _ENDS.finditer(paragraph):
            numbers_an_item = end["stop"] == "." and _ITEM_NUMBER.fullmatch(paragraph, start, end.start())
            if not numbers_an_item and (not end["stop"] or _is_an_end(paragraph, end, has_capitals)):
                sentences.append(paragraph[start : end.end()])
                start = end.end()
        sentences.append(paragraph[start:])
    return tuple(" ".join(sentence.split()) for sentence in sentences if re.search(r"\w", sentence))


def _is_an_end(text: str, end: re.Match[str], has_capitals: bool) -> bool:
    following = text[end.end() : end.end() + 1]
    if has_capitals and following.islower():
        return False
    word = _LAST_WORD.search(text[max(0, end.start() - 12) : end.start()])
    if end["stop"] != "." or not word:
        return True
    is_initial = re.fullmatch(r"[A-HJ-Z]|([A-Za-z]\.)+[A-Za-z]", word[0])
    return not (
        is_initial or _TITLES.fullmatch(word[0]) or (following.isdigit() and _BEFORE_NUMBERS.fullmatch(word[0]))
    )
