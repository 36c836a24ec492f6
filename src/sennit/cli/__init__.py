"""The `sennit` command: arguments and printing. Commands import what they need, so that `--help` is instant."""

import io
import logging
import os
import sys
import traceback
from dataclasses import asdict
from types import TracebackType

from sennit.cli import chat, data, exporting, importing, predicting, runs, serving, studies
from sennit.cli.app import app, print_json
from sennit.cli.process import tune
from sennit.errors import Finding, SennitError, first_line, log, printable, redacted
from sennit.progress import console

__all__ = ["app", "chat", "data", "exporting", "importing", "main", "predicting", "runs", "serving", "studies"]


class _Printer(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        finding = record.args[0] if isinstance(record.args, tuple) and record.args else None
        if isinstance(finding, Finding):
            _say(finding)
        else:
            console().print(printable(record.getMessage()))


def _say(finding: Finding) -> None:
    from sennit.reporting.terminal import finding_text

    console().print(finding_text(finding))


def _print_traceback(kind: type[BaseException], error: BaseException, frames: TracebackType | None) -> None:
    sys.stderr.write(redacted("".join(traceback.format_exception(kind, error, frames))))


def main(arguments: list[str] | None = None) -> None:
    arguments = sys.argv[1:] if arguments is None else arguments
    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper):
            stream.reconfigure(errors="backslashreplace")
    log.handlers, log.propagate = [_Printer()], False
    log.setLevel(logging.INFO)
    tune()
    try:
        app([argument for argument in arguments if argument != "--debug"], prog_name="sennit")
    except BrokenPipeError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
    except Exception as error:
        if "--debug" in arguments:
            sys.excepthook = _print_traceback
            raise
        unexpected = f"{type(error).__name__}: {first_line(error)}.", "run it again with --debug to see where."
        known = error if isinstance(error, SennitError) else SennitError("unexpected", *unexpected)
        if int(os.environ.get("RANK", 0)) == 0 or not known.is_shared:
            for finding in known.findings:
                _say(finding)
        if "--json" in arguments:
            print_json({"findings": list(map(asdict, known.findings)), "coverage": {}, "bad_rows": []})
        if int(os.environ.get("WORLD_SIZE", 1)) > 1:
            sys.stderr.flush()
            os._exit(known.exit_status)  # A broken process group can hang in its own clean-up.
        sys.exit(known.exit_status)
