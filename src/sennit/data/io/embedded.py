"""Files that a cell holds as text: base64, a `data:` URI, or what Python prints for bytes."""

import ast
import base64
import re
from typing import Literal
from urllib.parse import unquote_to_bytes

from sennit.errors import BadSample, quote

Kind = Literal["image", "audio", "video"]

_SHORTEST = 32
"""Characters. The smallest GIF takes 36."""
_LONGEST_PATH = 4096
_HEAD = 2048
_LETTERS_READ = 512
"""Enough for the third packet of an MPEG transport stream, the deepest of the signatures."""
_SIGNATURES: dict[Kind, re.Pattern[bytes]] = {
    "image": re.compile(
        rb"\xff\xd8\xff|\x89PNG|GIF8[79]a|RIFF....WEBP|BM....\0\0\0\0|II\*\0|MM\0\*|\0\0\0\x0cjP  |P[56]\s\d+\s\d+\s"
        rb"|....ftyp(avi[fs]|hei[cx]|mif1)",
        re.DOTALL,
    ),
    "audio": re.compile(
        rb"RIFF....WAVE|fLaC[\0\x80]|OggS\0|ID3[\2-\4]\0|\xff[\xe3\xf1\xf3\xf9\xfa\xfb]|FORM....AIF|....ftypM4[AB]",
        re.DOTALL,
    ),
    "video": re.compile(
        rb"....(ftyp|moov|mdat)|\x1a\x45\xdf\xa3|RIFF....AVI |FLV\1|\0\0\1\xba|G[@A].{186}G.{187}G", re.DOTALL
    ),
}
_DATA_URI = re.compile(r"data:(?:(\w+)/[\w.+-]+)?(?:;[^;,]{0,200}){0,8}?(;base64)?,", re.IGNORECASE)
# The second form is what pandas writes to CSV for a media column of the datasets library.
_BYTES_LITERAL = re.compile(r"""(?:\{'bytes': )?b(['"])""")
_BASE64 = re.compile(r"[A-Za-z0-9+/_\-\s]++[=\s]*")
_LINE_BREAKS = re.compile(r"\s+|\\[rn]")
_TO_STANDARD = str.maketrans("-_", "+/")


def embedded_kind(text: str) -> Kind | None:
    """Returns the kind of file that a text holds, or None if it holds none. Only its start is read."""
    head = text[:_HEAD].lstrip()
    if uri := _DATA_URI.match(head):
        stated = [kind for kind in _SIGNATURES if kind == (uri[1] or "").lower()]
        return stated[0] if stated else _kind_of(_base64_head(head[uri.end() :]))
    if literal := _BYTES_LITERAL.match(head):
        inside = head[literal.end() :]
        return _kind_of(_base64_head(inside.rstrip().removesuffix(literal[1]))) or _kind_of(_escaped_head(inside))
    return _kind_of(_base64_head(head))


def embedded_bytes(text: str) -> bytes | None:
    """Decodes the file that a text holds, or returns None for a file's name. Raises BadSample if it is damaged."""
    if len(text) < _SHORTEST and not text.startswith("data:"):
        return None
    try:
        if uri := _DATA_URI.match(text):
            content = unquote_to_bytes(text[uri.end() :])
            return _from_base64(content.decode("ascii")) if uri[2] else content
        if "." in text[-8:] and not text.endswith(("'", '"', "}")):
            return None
        if _BYTES_LITERAL.match(text) and (embedded_kind(text) or len(text) > _LONGEST_PATH):
            value = ast.literal_eval(text)
            return unwrapped(bytes(value["bytes"] if isinstance(value, dict) else value))
        head = _base64_head(text[:_HEAD])
        if _kind_of(head) or head.startswith(b"\x93NUMPY") or (len(text) > _LONGEST_PATH and _is_one_run(text)):
            return _from_base64(text)
    except (ValueError, SyntaxError, TypeError):
        message = f"{quote(text, 40)} begins as a file in base64 or as bytes, but is cut short or damaged."
        fix = "write the cell again, or give a file's path. Excel cuts a cell at 32,767 characters."
        raise BadSample("media-damaged", message, fix) from None
    return None


def unwrapped(data: bytes) -> bytes:
    """Returns a file's bytes, given either them or their base64."""
    head = data[:_HEAD]
    if head.isascii() and embedded_kind(head.decode()):
        return embedded_bytes(data.decode("latin-1").strip()) or data
    return data


def _kind_of(head: bytes) -> Kind | None:
    for kind, signature in _SIGNATURES.items():
        if signature.match(head):
            return kind
    return None


def _is_one_run(text: str) -> bool:
    """Tells base64 from words without punctuation, which are in its alphabet too but have spaces between them."""
    return " " not in text and bool(_BASE64.fullmatch(text))


def _base64_head(head: str) -> bytes:
    letters = _LINE_BREAKS.sub("", head)[:_LETTERS_READ]
    if len(letters) < _SHORTEST or not _BASE64.fullmatch(letters):
        return b""
    letters = letters.rstrip("=")
    return _from_base64(letters[: len(letters) // 4 * 4])


def _escaped_head(head: str) -> bytes:
    whole_escapes = re.match(r"(?:[ -\[\]-~]|\\x[0-9a-f]{2}|\\[\\'nrt])*", head)
    assert whole_escapes
    return whole_escapes[0].encode().decode("unicode_escape").encode("latin-1")


def _from_base64(text: str) -> bytes:
    letters = "".join(text.replace("\\n", "").replace("\\r", "").split()).rstrip("=").translate(_TO_STANDARD)
    return base64.b64decode(letters + "=" * (-len(letters) % 4), validate=True)
