"""A comparison of runs, as values, as a table or as a page."""

import os
from pathlib import Path
from typing import Any

from sennit.api.outputs import Output
from sennit.api.results import write_results
from sennit.data.sources.frames import as_data_frame
from sennit.errors import log
from sennit.files import display
from sennit.reporting.comparison import compare_runs, flat_group
from sennit.reporting.comparison_page import write_comparison


def compare(
    *runs: str | os.PathLike[str],
    sort: str | None = None,
    as_frame: bool = False,
    output: str | os.PathLike[str] | None = None,
) -> Any:
    """Compares run folders, sweeps, or folders of runs. `sort` is a metric, and the task's main one unless stated.

    `settings` and `metrics` each map a name to a value for every run, with None where a run has none. `groups` has a
    row for each setting, the best first, which is what `as_frame` returns. `output` names an .html page to write, or a
    table of those rows.
    """
    found = compare_runs([Path(run) for run in runs], sort)
    if output:
        path, guard = Path(output), Output(Path(output))
        for run in found["runs"]:
            guard.apart_from_run(run)
        if path.suffix.lower() in (".html", ".htm"):
            write_comparison(found, path)
        else:
            write_results(path, map(flat_group, found["groups"]))
        log.info("Wrote %s.", display(path))
    return as_data_frame(map(flat_group, found["groups"])) if as_frame else found
