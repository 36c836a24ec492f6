"""A text classifier that trains in a fraction of a second, and ways to compare folders."""

from pathlib import Path

from tests.helpers import EXACT, merged, write_rows


def reviews(count=16, tail=""):
    return [{"text": f"item {n} is kind{n % 2}{tail}", "label": ["good", "bad"][n % 2]} for n in range(count)]


def small_config(**changes):
    """It reads train.jsonl and val.jsonl from the working folder, which are written unless they are there."""
    for name, rows in (("train.jsonl", reviews()), ("val.jsonl", reviews(6, " too"))):
        if not Path(name).exists():
            write_rows(name, rows)
    base = {
        "task": "classify",
        "output": "run",
        "data": {"train": "train.jsonl", "val": "val.jsonl", "workers": 0, "fields": {"text": {}, "label": {}}},
        "model": {"type": "concat", "hidden": 8, "encoders": {"text": {"width": 8, "layers": 1}}},
        "trainer": {"steps": 2, "batch_size": 8, "log_every": 1, "check": False, **EXACT},
    }
    return merged(base, **changes)


def contents(folder):
    files = [path for path in Path(folder).rglob("*") if path.is_file() and path.name != ".lock"]
    return {path.relative_to(folder).as_posix(): path.read_bytes() for path in files}


def write_files(folder, files):
    for name, data in files.items():
        Path(folder, name).parent.mkdir(parents=True, exist_ok=True)
        Path(folder, name).write_bytes(data)
