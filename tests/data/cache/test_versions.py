"""Cache entries outlive a change of sennit's code, and end with the version of their kind."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pyarrow as pa
import pytest
from PIL import Image

import sennit
from sennit.data import ImageField, LabelField, Loader, cache, read
from sennit.data.cache.store import Store
from sennit.data.cache.versions import VERSIONS
from sennit.hashing import code_digest, digest, file_digest

PINNED = {
    "index": (1, "09424935dc52cbc0000925386a623599"),
    "survey": (5, "9c5281638cbadceee2f4890108fc3dad"),
    "pixels": (1, "58292a623b624e2337b16cf0c79dbf59"),
}
"""For each kind, a version and a digest of what its entries hold under that version."""

FILL_THE_CACHE = """
import sennit
from sennit.data import ImageField, LabelField, Loader, TextField, read

fields = {"image": ImageField(size=8, cache=True), "text": TextField(), "label": LabelField()}
list(Loader(read("rows.csv", where={"size": {"min": 2}}), fields, 4, augment=False, workers=0))
print(sennit.__file__)
"""


@pytest.fixture
def rows():
    ramp = np.arange(20 * 14 * 3).reshape(20, 14, 3)
    for number in range(4):
        Image.fromarray((ramp * (number + 3) % 256).astype(np.uint8)).save(f"{number}.png")
    lines = [
        "image,text,label,size",
        '0.png,"a café, open", Yes ,1',
        "1.png,b,no,2",
        "2.png,c,no,3,a cell too many",
        "",
        '2.png,"two\nlines",yes,4.0',
        "3.png,e,No,5",
    ]
    Path("rows.csv").write_text("\n".join(lines), encoding="utf-8")


def index_content(entry):
    about = json.loads((entry / "about.json").read_text())
    return [about, pa.ipc.open_file(entry / "rows.arrow").read_all().to_pylist()]


def survey_content(entry):
    if (entry / "array.npy").exists():
        return np.load(entry / "array.npy").tolist()
    return json.loads((entry / "value.json").read_text())


def pixels_content(entry):
    return sorted(file_digest(segment) for segment in entry.glob("*.bin"))


def test_what_an_entry_holds_changes_only_with_its_version(cold_cache, rows):
    fields = {"image": ImageField(size=8, cache=True), "label": LabelField()}
    list(Loader(read("rows.csv", where={"size": {"min": 2}}), fields, 4, augment=False, workers=0))
    found = {}
    for kind, content in {"index": index_content, "survey": survey_content, "pixels": pixels_content}.items():
        held = [content(entry.path) for entry in cache.entries() if entry.kind == kind]
        assert any(held)
        found[kind] = (VERSIONS[kind], digest(sorted(map(digest, held))))
    assert found == PINNED, "Raise the kind's number in data/cache/versions.py, then pin the new pair here."


def test_a_copy_of_the_package_with_comments_added_reuses_every_entry(cold_cache, rows, tmp_path):
    def files():
        stored = [path for path in cold_cache.glob("*/*/*") if path.name != "index.sqlite"]
        return {path: (path.stat().st_size, path.stat().st_mtime_ns) for path in stored}

    exec(FILL_THE_CACHE, {})
    filled = files()
    assert {entry.kind for entry in cache.entries()} == {"index", "survey", "tokenizer", "pixels"}
    copy = tmp_path / "upgraded" / "sennit"
    shutil.copytree(Path(sennit.__file__).parent, copy, ignore=shutil.ignore_patterns("__pycache__"))
    for file in copy.rglob("*.py"):
        file.write_bytes(file.read_bytes() + b"# A comment.\n")
    environment = os.environ | {"PYTHONPATH": str(copy.parent)}
    printed = subprocess.check_output([sys.executable, "-c", FILL_THE_CACHE], env=environment, text=True)
    assert Path(printed.strip()).parent == copy
    assert files() == filled


def test_raising_a_version_ends_the_entries_of_that_kind_alone(cold_cache, monkeypatch):
    assert cache.value("key", lambda: "old") == "old"
    Store("features", "key").put({"row": np.ones(2)})
    monkeypatch.setitem(VERSIONS, "survey", VERSIONS["survey"] + 1)
    assert cache.value("key", lambda: "new") == "new"
    assert Store("features", "key").present(["row"]) == {"row"}
    monkeypatch.setitem(VERSIONS, "features", VERSIONS["features"] + 1)
    assert Store("features", "key").present(["row"]) == set()


def test_a_plugin_counts_by_its_file(tmp_path, monkeypatch):
    file = tmp_path / "tagged_field.py"
    file.write_text("from sennit.data import LabelField\n\nclass Tagged(LabelField): ...\n")
    monkeypatch.syspath_prepend(tmp_path)
    plugin = __import__("tagged_field").Tagged
    before = code_digest(plugin)
    file.write_text(f"{file.read_text()}# A comment.\n")
    assert len({before, code_digest(plugin), code_digest(LabelField), None}) == 4
    del sys.modules["tagged_field"]
    assert code_digest(plugin) is None
