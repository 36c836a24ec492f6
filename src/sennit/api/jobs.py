"""Predictions that go to a file, and go on where they were stopped.

Results are appended to a journal beside the output, whose first line says which rows, model and options they are of.
The output is written from it at the end, so it is either whole or as it was.
"""

import json
import os
from collections.abc import Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import IO, TYPE_CHECKING, Any

import xxhash

from sennit.api import captions, outputs
from sennit.api.answering import Result, answers
from sennit.api.fingerprints import field_fingerprint, model_fingerprint
from sennit.api.reading import as_listed
from sennit.api.requests import Request
from sennit.api.results import Spooled, as_line, require_writable_format, write_results
from sennit.config.settings import as_list, is_url
from sennit.data.cache.folders import lock_for
from sennit.data.fields.base import Field
from sennit.data.fields.protocols import NamesFiles
from sennit.data.io import storage
from sennit.data.sources import listing
from sennit.data.sources.base import Source
from sennit.data.sources.frames import is_frame
from sennit.data.sources.opening import read
from sennit.data.sources.streams import Stream
from sennit.errors import Place, SennitError, log, plural
from sennit.files import display, require_format, write_text, writing
from sennit.hashing import digest

if TYPE_CHECKING:
    from sennit.api.prediction import Predictor

FORMAT = 1
_MARK = "sennit_predictions"
_LONGEST_HEADER, _ROWS_OF_A_LONG_JOB = 1 << 16, 1000
_DIFFERENCES = {"rows": "other rows or files", "model": "another model", "options": "other options"}


@dataclass
class Tally:
    """Counts the results of a job."""

    good: int = 0
    failed: int = 0
    first_error: str = ""

    def counted(self, results: Iterable[Result]) -> Iterator[Result]:
        for result in results:
            self.add(result)
            yield result

    def add(self, result: Result) -> None:
        self.failed += "error" in result
        self.good += "error" not in result
        self.first_error = self.first_error or result.get("error", "")

    def require_good(self, output: Path) -> None:
        """Keeps a job in which every row failed from replacing earlier results."""
        if not self.good and output.exists():
            message = f"is left as it was, since every row failed. The first: {self.first_error}"
            fix = "mend that, or leave out -o to see the error of each row."
            raise SennitError("rows-failed", message, fix, Place(display(output)))


def write(
    predictor: "Predictor", rows: Any, output: Path, request: Request, batch_size: int, all_columns: bool, restart: bool
) -> Tally:
    """All ranks must call it. Rows in memory are never resumed."""
    require_writable_format(output)
    guard = outputs.Output(output)
    guard.apart_from_given(rows, predictor.fields)
    guard.apart_from_model(predictor._saved)
    question = request.question(predictor, batch_size)
    all_columns = all_columns or bool(request.keep or request.top_k or request.explain)
    ranks, step_size = predictor.ranks, batch_size * predictor.ranks.size
    is_in_memory = as_listed(rows) is not None or is_frame(rows)
    source = rows if is_in_memory else captions.with_uncaptioned_images(read(rows), predictor.fields)
    with ExitStack() as stack:

        def begin() -> int:
            about = _about(predictor, source, request)
            journal.open(stack, about, step_size, restart)
            return journal.tally.good + journal.tally.failed

        journal = _Journal(output)
        done = ranks.on_first(begin)
        if done:
            log.info("Resuming after %s.", plural(done, "row"))
        elif isinstance(source, Source) and len(source) > _ROWS_OF_A_LONG_JOB:
            log.info("If this job is stopped, the same command resumes it.")
        for result in answers(predictor, source, question, done // step_size):
            if ranks.is_first:
                journal.append(result)
        return ranks.on_first(lambda: journal.finish(all_columns))


class _Journal:
    def __init__(self, output: Path) -> None:
        self._output, self._path = output, output.with_name(f".{output.name}.unfinished")
        self.tally = Tally()
        self._file: IO[bytes]
        self._start = 0

    def open(self, stack: ExitStack, about: Mapping[str, str | None], step_size: int, restart: bool) -> None:
        stack.enter_context(_alone_at(self._output))
        header = self._header()
        if header is None or restart or header["rows"] is None:
            write_text(self._path, json.dumps({_MARK: True, "format": FORMAT, **about}) + "\n")
        else:
            self._require_same(header, about)
        with writing(self._output):
            self._file = stack.enter_context(self._path.open("rb+"))
            stack.callback(self._close, about["rows"] is not None)
            self._start = len(self._file.readline())
            self._keep_whole_steps(step_size)
        self._step_size = step_size

    def _header(self) -> dict[str, Any] | None:
        if not os.path.lexists(self._path):
            return None
        with suppress(OSError, ValueError), self._path.open("rb") as file:
            header = json.loads(file.readline(_LONGEST_HEADER))
            if isinstance(header, dict) and header.get(_MARK) is True and not self._path.is_symlink():
                require_format(header["format"], FORMAT, display(self._path))
                return header
        message = "is where unfinished predictions are kept, and sennit did not write it."
        raise SennitError("output-occupied", message, "move it, or choose another output.", Place(display(self._path)))

    def _require_same(self, header: Mapping[str, Any], about: Mapping[str, str | None]) -> None:
        if causes := [words for key, words in _DIFFERENCES.items() if header[key] != about[key]]:
            message = f"has unfinished predictions, which were made with {' and '.join(causes)}."
            fix = "run it as it was begun, or add --restart (restart=True from Python) to discard them."
            raise SennitError("resume-differs", message, fix, Place(display(self._output)))

    def _keep_whole_steps(self, step_size: int) -> None:
        """Goes back to the end of a batch, so that each row has the same neighbours and so the same rounding."""
        end = position = self._start
        step: list[Result] = []
        with suppress(ValueError):  # A kill may leave half a line.
            for line in self._file:
                step.append(json.loads(line if line.endswith(b"\n") else b""))
                position += len(line)
                if len(step) == step_size:
                    end = position
                    while step:
                        self.tally.add(step.pop(0))
        self._file.seek(end)
        self._file.truncate()

    def append(self, result: Result) -> None:
        self.tally.add(result)
        with writing(self._output):
            self._file.write(as_line(result))
            if (self.tally.good + self.tally.failed) % self._step_size == 0:
                self._file.flush()

    def finish(self, all_columns: bool) -> Tally:
        self.tally.require_good(self._output)
        write_results(self._output, Spooled(self._file, self._start), all_columns)
        self._close(is_resumable=False)
        return self.tally

    def _close(self, is_resumable: bool) -> None:
        """A journal stays only if there is something in it to go on from."""
        if not self._file.closed:
            with suppress(OSError):  # The disk is full, and what was written earlier still counts.
                self._file.close()
            if not (is_resumable and self.tally.good):
                self._path.unlink(missing_ok=True)


@contextmanager
def _alone_at(output: Path) -> Iterator[None]:
    from filelock import Timeout

    lock = lock_for(digest("predictions", os.path.realpath(output)))
    try:
        lock.acquire(timeout=0)
    except Timeout as error:
        fix = "wait for it, or choose another output."
        raise SennitError("run-locked", "is being written by another job.", fix, Place(display(output))) from error
    except OSError:
        pass  # A cache that someone else filled may be read-only.
    try:
        yield
    finally:
        lock.release()


def _about(predictor: "Predictor", source: object, request: Request) -> dict[str, str | None]:
    rows = _rows_fingerprint(source, list(predictor.fields.values())) if isinstance(source, Source | Stream) else None
    if rows is None:
        return dict.fromkeys(_DIFFERENCES)
    fields = [field_fingerprint(predictor, field) for field in predictor.fields.values()]
    settings = predictor._task.settings.model_dump(mode="json")
    return {"rows": rows, "model": model_fingerprint(predictor), "options": digest(fields, settings, asdict(request))}


def _rows_fingerprint(source: Source | Stream, fields: list[Field]) -> str | None:
    """Names the rows with the local files that they point to. It is None where nothing can."""
    paths = as_list(source.settings.path)
    content: object = source.fingerprint if isinstance(source, Source) else None
    if isinstance(source, Stream) and paths:
        with suppress(SennitError, OSError):  # A data set on the hub has a name and no files.
            content = [storage.stamp(file) for file in listing.expand(paths).paths]
    if not (paths and content):
        return None
    stamps = xxhash.xxh3_128()
    reads_files = any(isinstance(field, NamesFiles) or getattr(field.settings, "processor", None) for field in fields)
    if reads_files and not any(map(is_url, paths)):
        for record, folder in outputs.records_with_folders(source):
            for file in sorted(outputs.media_in(record, folder, fields)):
                with suppress(OSError, ValueError):
                    status = Path(file).stat()
                    stamps.update(f"{status.st_size}:{status.st_mtime_ns} ".encode())
    return digest(content, source.settings.model_dump(mode="json"), stamps.hexdigest())
