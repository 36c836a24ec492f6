"""Every command of the tutorials runs, on less data and with tiny models in place of the pretrained ones."""

import json
import shlex
from pathlib import Path

import pytest

from sennit import demo, practice
from tests.tutorials import TUTORIALS, follow

LAST_OUTPUTS = {
    "table": "price_high",
    "memes": "sennit-demo",
    "search": "similarity",
    "chat": "finish_reason",
    "plugin": "probabilities",
}


@pytest.fixture
def run_sennit(cli, models, monkeypatch):
    monkeypatch.setattr("sennit.scaffold.presets.SMALL_ENCODERS", {"image": models.vit, "text": models.bert})
    monkeypatch.setattr(demo, "_SPLITS", {"train": 48, "dev_seen": 16, "test_seen": 4})
    monkeypatch.setattr(practice, "_LISTINGS", 120)
    monkeypatch.setattr(practice, "_CHATS", 20)

    def run(arguments):
        status, out, err = cli(*arguments)
        assert status == 0, err
        return out + err

    return run


@pytest.mark.slow
@pytest.mark.parametrize("name", sorted(path.stem for path in TUTORIALS.glob("*.md")))
def test_a_tutorial_leads_to_its_result(name, run_sennit, models):
    stand_ins = {
        "facebook/dinov2-small": models.vit,
        "sentence-transformers/all-MiniLM-L6-v2": models.bert,
        "HuggingFaceTB/SmolLM2-135M-Instruct": models.llama,
        "photos/401.jpg": "photos/121.jpg",
    }
    *_, (_, last) = follow(name, run_sennit, stand_ins)
    assert LAST_OUTPUTS[name] in last


@pytest.mark.slow
def test_the_notebook_runs_and_ends_with_prices(run_sennit):
    cells, variables = json.loads((TUTORIALS / "table.ipynb").read_text(encoding="utf-8"))["cells"], {}
    for code in ("".join(cell["source"]) for cell in cells if cell["cell_type"] == "code"):
        if code.startswith("!sennit"):
            run_sennit(shlex.split(code)[1:])
        else:
            exec(code, variables)
    assert "<iframe" in variables["run"]._repr_html_()
    assert len(variables["prices"]) == len(Path("shop/new.csv").read_text().splitlines()) - 1


def test_practice_data_takes_no_folder_that_exists(cli):
    Path("chats").mkdir()
    assert (cli("demo", "--data", "chats")[0], list(Path("chats").iterdir())) == (1, [])
    assert cli("demo", "other", "--data", "chats")[0] == 0
    assert Path("other/tickets.jsonl").read_text().count("Ticket ") == 200
