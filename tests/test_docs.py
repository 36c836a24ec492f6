"""The docs stay true: their examples run, and their lists are whole."""

import re
import runpy
import shlex
from pathlib import Path

import jsonschema
import pytest
import yaml

from sennit import demo
from sennit.api.describing import json_schema
from sennit.config.accepting import CODES_FILE
from sennit.experiment.schema import read_config
from tests.helpers import ROOT

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
PLACEHOLDER = re.compile(r"\b(DIR|DATA|RUN|CONFIG|FOLDER)\b")


def text(name):
    return (ROOT / "docs" / name).read_text(encoding="utf-8")


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_examples_run_and_links_lead_somewhere(page, models, cli, monkeypatch):
    content = page.read_text(encoding="utf-8")
    for link in re.findall(r"\]\(([^)#]+)", re.sub(r"```.*?```", "", content, flags=re.DOTALL)):
        assert (page.parent / link).exists(), link
    stand_ins = {"google-bert/bert-base-uncased": models.bert, "HuggingFaceTB/SmolLM2-135M-Instruct": models.llama}
    monkeypatch.setattr("sennit.scaffold.presets.SMALL_ENCODERS", {"image": models.vit, "text": models.bert})
    monkeypatch.setattr(demo, "_SPLITS", {"train": 48, "dev_seen": 16, "test_seen": 4})
    monkeypatch.setattr("sennit.practice._LISTINGS", 120)
    demo.write_demo(Path("sennit-demo").absolute())
    for kind, block in re.findall(r"```(\w+)\n(.*?)```", content, re.DOTALL):
        if kind == "yaml":
            jsonschema.validate(yaml.safe_load(block), json_schema())
            Path("block.yaml").write_text(block if "task:" in block else f"{block}\ninclude: sennit-demo/config.yaml")
            read_config("block.yaml")
            if named := re.match(r"# ([\w-]+\.yaml)\n", block):
                Path(named[1]).write_text(block)
        for name, folder in stand_ins.items():
            block = block.replace(name, folder)
        if kind == "python":
            exec(block, {})
        for line in block.replace("\\\n", "").splitlines() if kind == "sh" else ():
            program, *arguments = shlex.split(line, comments=True) or [""]
            if arguments[:1] == ["serve"]:  # It would never end. The tutorials' test starts servers.
                continue
            if program == "sennit" and not PLACEHOLDER.search(line):
                status, _, err = cli(*arguments)
                assert status == 0, err
            elif program == "sennit" and arguments[0] in ("train", "eval") and not PLACEHOLDER.search(arguments[1]):
                read_config(arguments[1], [each for each in arguments[2:] if "=" in each])


def test_the_architecture_page_names_files_that_exist():
    files = [path.as_posix() for path in (ROOT / "src/sennit").rglob("*.py")]
    named = re.findall(r"`([\w/]+\.py)`", text("architecture.md"))
    assert len(named) > 30
    assert [name for name in named if not any(file.endswith(f"/{name}") for file in files)] == []


def test_the_config_reference_is_current():
    assert runpy.run_path(str(ROOT / "docs/generate.py"))["reference"]() == text("config.md")


def test_accept_knows_every_listed_code():
    listed = runpy.run_path(str(ROOT / "docs/generate.py"))["codes"]()
    assert CODES_FILE.read_text(encoding="utf-8") == listed, "run docs/generate.py"


def test_every_code_is_listed_and_every_listed_code_exists():
    source = "".join(path.read_text(encoding="utf-8") for path in (ROOT / "src").rglob("*.py"))
    used = set(re.findall(r'\b(?:Finding|\w+Error|BadSample|Interrupted|warn|note)\(\s*"([a-z-]+)",', source))
    rows = [
        line.split("|")[1] for line in text("troubleshooting.md").partition("## Codes")[2].splitlines() if "| `" in line
    ]
    listed = set(re.findall(r"`([a-z-]+)`", "".join(rows)))
    assert used - listed == {"sennit"}  # The type of pydantic's errors, not a code.
    assert {code for code in listed if f'"{code}"' not in source} == set()


def test_the_api_page_is_current():
    script = runpy.run_path(str(ROOT / "docs/api_reference.py"))
    page = script["reference"]()
    assert page == text("api.md"), "run docs/generate.py"
    assert script["NO_DOCSTRING"] not in page, "give each public name a docstring"
