"""The cache beside a user's own files, and while it is being cleared."""

import os
import shutil
import sqlite3
from pathlib import Path

import numpy as np
import pytest

from sennit.data import cache
from sennit.data.cache.store import Store
from sennit.hashing import digest

KEY = digest("key")


def remove_root():
    shutil.rmtree(cache.root())


def test_clearing_and_trimming_take_only_entries(cold_cache, cli, monkeypatch):
    theirs = {
        "features/coco/1.npy": "a",
        f"features/{digest(1)}/1.npy": "b",
        f"index/{digest(2)}/manifest.json": '{"files": ["a"]}',
        f"pixels/{digest(3)}/index.sqlite": "c",
        "index/.notes.partial/a.txt": "d",
        "last-step.png": "e",
    }
    for name, text in theirs.items():
        (cold_cache / name).parent.mkdir(parents=True, exist_ok=True)
        (cold_cache / name).write_text(text)
    before = set(cold_cache.glob("*/*"))

    def trim():
        for path in cold_cache.glob("*/*"):
            os.utime(path, (0, 0))
        with monkeypatch.context() as patched:
            patched.setenv("SENNIT_CACHE_LIMIT", "1")
            cache.trim()

    for empty in (trim, lambda: cli("cache", "clear")):
        cache.value(KEY, lambda: 1)
        Store("features", KEY).put({"a": np.ones(3)})
        cache.last_sheet().write_text("picture")
        unmarked = cold_cache / "pixels" / KEY
        unmarked.mkdir()
        index = sqlite3.connect(unmarked / "index.sqlite")
        index.execute("CREATE TABLE arrays (key TEXT PRIMARY KEY, segment, offset, size, layout, hash) WITHOUT ROWID")
        index.close()
        assert len(cache.entries()) == 4
        empty()
        assert {path for path in cold_cache.glob("*/*") if path.parent.name != "locks"} == before
        assert {name: (cold_cache / name).read_text() for name in theirs} == theirs


@pytest.mark.parametrize(("clear", "builds"), [(cache.clear, 1), (remove_root, 2)])
def test_an_entry_is_whole_though_the_cache_is_cleared_while_it_is_built(cold_cache, clear, builds):
    calls = []
    killed = cold_cache / "index" / f".{digest('killed')}.0123abcd.partial"
    killed.mkdir(parents=True)

    def build(folder):
        (folder / "first").write_text("1")
        if not calls:
            clear()
        calls.append(folder)
        folder.mkdir(parents=True, exist_ok=True)
        (folder / "second").write_text("2")

    entry = cache.folder("index", KEY, build)
    assert [(entry / name).read_text() for name in ("first", "second")] == ["1", "2"]
    assert len(calls) == builds
    assert not killed.exists()


def test_an_entry_that_goes_before_it_is_read_is_built_again(cold_cache):
    clears = [cache.clear]

    def read(folder):
        while clears:
            clears.pop()()
        return Path(folder, "a").read_text()

    assert cache.opened("index", KEY, lambda folder: (folder / "a").write_text("1"), read) == "1"


@pytest.mark.parametrize("clear", [cache.clear, remove_root])
def test_stores_go_on_sharing_after_the_cache_is_cleared(cold_cache, clear, caplog):
    first, second = Store("features", KEY), Store("features", KEY)
    first.put({"a": np.arange(3)})
    held = second.get(["a"])["a"]
    clear()
    first.put({"b": np.arange(4)})
    second.put({"c": np.arange(5)})
    assert held.tolist() == [0, 1, 2]
    for store in (first, second):
        assert {key: len(array) for key, array in store.get(["a", "b", "c"]).items()} == {"b": 4, "c": 5}
    assert not caplog.text
