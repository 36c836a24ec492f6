"""Runs side by side: the settings that differ, and the metrics."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import yaml

from sennit.config.tree import dotted, leaves
from sennit.errors import redacted_tree
from sennit.files import display
from sennit.training.run_folder import RunFolder


def compare(runs: Sequence[str | Path]) -> dict[str, Any]:
    """`settings` and `metrics` each map a name to a value for every run, with None where a run has none."""
    folders = [RunFolder(run).require() for run in runs]
    trees = [yaml.safe_load((folder.path / "config.yaml").read_text(encoding="utf-8")) for folder in folders]
    settings = [{dotted(key): value for key, value in leaves(tree) if key != ("output",)} for tree in trees]
    summaries = [folder.summary() for folder in folders]
    metrics = []
    for run_settings, summary in zip(settings, summaries, strict=True):
        for split, fingerprints in summary["data"].items():
            run_settings[f"rows of {split}"] = " ".join(str(fingerprint)[:8] for fingerprint in fingerprints)
        run_metrics = {"status": summary["status"], "best step": summary.get("best_step")}
        for split, values in summary.get("metrics", {}).items():
            run_metrics |= {f"{split} {name}": value for name, value in values.items()}
        metrics.append(run_metrics)
    differing = {key: values for key, values in _columns(settings).items() if any(v != values[0] for v in values)}
    return {
        "runs": [display(folder.path.absolute()) for folder in folders],
        "settings": redacted_tree(differing),
        "metrics": _columns(metrics),
    }


def _columns(rows: list[dict[str, Any]]) -> dict[str, list[Any]]:
    keys = dict.fromkeys(key for row in rows for key in row)
    return {key: [row.get(key) for row in rows] for key in keys}
