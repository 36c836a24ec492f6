"""What the HTML pages share: their templates, and the way that they print numbers."""

import base64
import hashlib
from pathlib import Path

import jinja2

from sennit.files import write_text

_TEMPLATES = Path(__file__).with_name("templates")


def number_text(value: float | None) -> str:
    """Gives a share three decimals, and a price none."""
    if value is None:
        return ""
    return f"{value:,.0f}" if abs(value) >= 1000 else f"{value:.3g}" if 0 < abs(value) < 0.001 else f"{value:.3f}"


def write_page(path: Path, template: str, **values: object) -> None:
    """Every value is escaped, and the page's policy lets no script run but its own."""
    loader = jinja2.FileSystemLoader(_TEMPLATES)
    environment = jinja2.Environment(loader=loader, autoescape=True, trim_blocks=True, lstrip_blocks=True)
    environment.filters["number"] = number_text
    script = (_TEMPLATES / "tables.js").read_text(encoding="utf-8")
    script_hash = base64.b64encode(hashlib.sha256(script.encode()).digest()).decode()
    page = environment.get_template(template).render(values, script=script, script_hash=script_hash)
    write_text(path, page.encode(errors="replace").decode())
