"""Follows a tutorial as its reader would: saves its files, and runs its commands in order."""

import re
import shlex
import subprocess
from contextlib import ExitStack
from pathlib import Path

from tests.helpers import ROOT
from tests.serving.servers import command

TUTORIALS = ROOT / "docs/tutorials"
ADDRESS = "http://127.0.0.1:8000"


def follow(name, run_sennit, stand_ins=None):
    """Yields each command with what it printed. `run_sennit` takes a command's arguments, and returns that.

    `stand_ins` are texts to replace, such as the names of models.
    """
    page, address = (TUTORIALS / f"{name}.md").read_text(encoding="utf-8"), None
    for text, stand_in in (stand_ins or {}).items():
        page = page.replace(text, stand_in)
    with ExitStack() as servers:
        for kind, block in re.findall(r"```(\w+)\n(.*?)```", page, re.DOTALL):
            if named := re.match(r"# ([\w-]+\.(yaml|py))\n", block):
                Path(named[1]).write_text(block, encoding="utf-8")
            for line in block.replace("\\\n", "").splitlines() if kind == "sh" else ():
                program, *arguments = shlex.split(line, comments=True)
                if [program, *arguments[:1]] == ["sennit", "serve"]:
                    _, address = servers.enter_context(command(*arguments[1:]))
                elif program == "sennit":
                    yield line, run_sennit(arguments)
                elif program == "curl":
                    call = ["curl", "--fail", "--silent", "--noproxy", "*"]
                    call += [argument.replace(ADDRESS, address) for argument in arguments]
                    yield line, subprocess.check_output(call, text=True)
                else:
                    assert program == "pip", line
