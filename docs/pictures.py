"""Follows the tutorials with the real models, prints what their commands print, and takes the pictures in pictures/.

    python -m docs.pictures FOLDER [TUTORIAL...]

FOLDER is a new one to work in. It needs Chromium, and takes about ten minutes on two cores.
"""

import os
import subprocess
import sys
from pathlib import Path

from PIL import Image

from tests.browser import browsing
from tests.tutorials import follow

PICTURES = Path(__file__).absolute().with_name("pictures")
WINDOW = {"viewport": {"width": 960, "height": 700}}
SIDE_BY_SIDE = """
body { display: grid; grid-template-columns: 400px 1fr; column-gap: 20px } dl { grid-column: span 2; margin-bottom: 0 }
"""
SHOTS = {
    "table": [("runs/listings/report.html", "report", ("#verdict", ".diagnostics", "#reliance"))],
    "memes": [("fusion.html", "comparison", ("#ranking", ".charts"))],
    "search": [("runs/search/report.html", "search", ("#neighbours",))],
    "chat": [("runs/tickets/report.html", "chat", ("#examples",))],
    "plugin": [("runs/mine/report.html", "plugin", ("#curves",))],
}
"""For each tutorial: a page, the picture's name, and the parts of the page that it shows."""


def run_sennit(arguments):
    command = [sys.executable, "-m", "sennit", *arguments]
    return subprocess.run(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True, check=True).stdout


def take(file, name, selectors):
    with browsing(Path(file).absolute().as_uri(), **WINDOW) as page:
        page.evaluate(
            "parts => document.body.replaceChildren(...parts.map(part => document.querySelector(part)))", selectors
        )
        page.add_style_tag(
            content="body { padding-bottom: 16px } h2 { margin-top: 16px } table { margin-bottom: 12px }"
        )
        page.add_style_tag(content=SIDE_BY_SIDE if name == "report" else ".query:nth-of-type(n+4) { display: none }")
        page.locator("body").screenshot(path=PICTURES / f"{name}.png")
    Image.open(PICTURES / f"{name}.png").convert("RGB").quantize(256, dither=Image.Dither.NONE).save(
        PICTURES / f"{name}.png"
    )


if __name__ == "__main__":
    work = Path(sys.argv[1]).absolute()
    for tutorial in sys.argv[2:] or SHOTS:
        (work / tutorial).mkdir(parents=True)
        os.chdir(work / tutorial)
        os.environ["SENNIT_CACHE"] = str(work / "cache")
        for line, output in follow(tutorial, run_sennit):
            print(f"$ {line}\n{output}", flush=True)
        for shot in SHOTS[tutorial]:
            take(*shot)
