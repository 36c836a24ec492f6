"""The codes that `accept` can name. docs/generate.py writes their list from the table in docs/troubleshooting.md."""

from collections.abc import Iterator, Sequence
from difflib import get_close_matches
from pathlib import Path

from sennit.errors import Finding, closest, quote

CODES_FILE = Path(__file__).with_name("codes.txt")
_LIKENESS_OF_A_TYPO = 0.9


def unknown_codes(accept: Sequence[str], has_plugins: bool) -> Iterator[Finding]:
    """Warns of each entry that is no code. Plugins may have codes of their own, so with any only typos count."""
    known = CODES_FILE.read_text(encoding="utf-8").split()
    for code in accept:
        if code in known or (has_plugins and not get_close_matches(code, known, cutoff=_LIKENESS_OF_A_TYPO)):
            continue
        near = closest(code, known)
        fix = f"did you mean {quote(near)}?" if near else "write the code that stands in brackets after the message."
        yield Finding("setting-unused", "warning", f"accept lists {quote(code)}, which no finding has.", fix)
