"""What a file is, by its first bytes, when it is not the image or clip that its row promised."""

import re

HEAD = 512
"""How many bytes tell a file's kind."""
COPY_AGAIN = "copy or download it again, or remove the row."
_CONVERT = "convert it to PNG or JPEG."
_UNPACK = "unpack it, and name the file inside."
_TEXT_START = rb"(?is)(\xef\xbb\xbf)?\s*"
_KINDS = (
    (rb"\Z", "empty", COPY_AGAIN),
    (rb"\0+\Z", "blank, with zeros where its content should be", COPY_AGAIN),
    (rb"version https://git-lfs", "a Git LFS pointer", "run `git lfs pull` in its repository."),
    (rb"\0\x05\x16\x07", "a macOS resource file", "remove the row."),
    (_TEXT_START + rb"(<[?!][^>]*>\s*)*<svg", "an SVG drawing", _CONVERT),
    (_TEXT_START + rb"<", "a web page", COPY_AGAIN),
    (rb"%PDF", "a PDF document", _CONVERT),
    (rb"PK\x03\x04", "a zip archive", _UNPACK),
    (rb"\x1f\x8b", "a gzip archive", _UNPACK),
    (rb"\x93NUMPY", "a NumPy array", "read it with an `array` field."),
    (rb"(?s).{128}DICM", "a DICOM file", _CONVERT),
    (rb"\xff\x0a|\0\0\0\x0cJXL ", "in the JPEG XL format", _CONVERT),
    (rb"8BPS", "a Photoshop document", _CONVERT),
    (rb"v/1\x01", "in the OpenEXR format", _CONVERT),
    (_TEXT_START + rb"[\t\n\r\x20-\x7e]+\Z", "text", COPY_AGAIN),
)


def other_kind(head: bytes) -> tuple[str, str] | None:
    """Words to follow "it is", and a fix."""
    for pattern, kind, fix in _KINDS:
        if re.match(pattern, head[:HEAD]):
            return kind, fix
    return None
