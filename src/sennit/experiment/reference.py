"""The model that a run started from, for a task that compares with it. No second model is ever in memory.

Where only adapters train, and they start at zero, it is the model with its adapters off. Any other run keeps the
starting values of its trained weights in a file, and puts them back in place once to score the rows that it will meet.
Scores are cached by the content of the model and of the row. One that is missing is made again from the file.
"""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager
from importlib.metadata import version
from itertools import islice

import numpy as np
import torch
import xxhash

from sennit.batch import Batch, to_device
from sennit.data.cache.store import Store
from sennit.data.loading.prefetcher import Batching, Position, Prefetcher
from sennit.errors import Place, SennitError
from sennit.experiment import weight_files
from sennit.experiment.assembly import Experiment
from sennit.files import atomically, display
from sennit.hashing import digest, file_digest
from sennit.memory import is_out_of_memory
from sennit.models import Network
from sennit.models.unpadded.rows import Rows
from sennit.progress import Progress
from sennit.tasks.reference import UsesReference
from sennit.training.engine import Engine
from sennit.training.evaluation import with_fillers
from sennit.training.run_files import REFERENCE
from sennit.training.run_folder import RunFolder


def record(experiment: Experiment, run: RunFolder) -> None:
    """Keeps what the reference needs. The first rank calls it once, before the first step."""
    model = experiment.model
    if not isinstance(experiment.task, UsesReference) or _starts_without_adapters(model):
        return
    trained = Engine(model, experiment.compute).whole_weights(trained=True)
    with atomically(run.path / REFERENCE) as scratch:
        weight_files.write_weights(trained, scratch)
        run.update(reference={"file": file_digest(scratch), "model": _model_digest(model)})


def attach(experiment: Experiment, engine: Engine, run: RunFolder) -> None:
    """Gives the task its reference, if it uses one. All ranks must call it."""
    task = experiment.task
    if isinstance(task, UsesReference):
        recorded = engine.ranks.on_first(lambda: run.summary().get("reference"))
        task.reference = _StartingWeights(engine, task, run, recorded) if recorded else _AdaptersOff(engine, task)


def score_ahead(experiment: Experiment, split: str, micro_batch_size: int | None, steps: int | None = None) -> None:
    """Scores a whole split, or the samples of so many steps of its first epoch. All ranks must call it."""
    reference = getattr(experiment.task, "reference", None)
    if not isinstance(reference, _StartingWeights):
        return
    prefetcher, ranks = experiment.prefetcher(split), experiment.ranks
    if steps is None:  # An epoch of a weighted mix passes over some samples.
        batching = Batching(prefetcher.batching.batch_size, prefetcher.batching.batch_tokens)
        prefetcher = Prefetcher(
            prefetcher.samples, batching, prefetcher.workers, None, prefetcher.device, ranks.rank, ranks.size
        )
    reference.fill(prefetcher, micro_batch_size, steps)


def _starts_without_adapters(model: Network) -> bool:
    """Tells whether turning the adapters off will give this model, however they are trained.

    That also restores the rows of added tokens, of which peft trains a copy.
    """
    trained = {name: weight for name, weight in model.named_parameters() if weight.requires_grad}
    if not model.backbone.peft_models() or not all("lora_" in name or "trainable_tokens" in name for name in trained):
        return False
    return not any(weight.any() for name, weight in trained.items() if ".lora_B." in name or "embedding_A" in name)


def _model_digest(model: Network) -> str:
    weights = xxhash.xxh3_128()
    for tensor in model.state_dict().values():
        weights.update(_bytes(tensor))
    checkpoint = model.backbone.checkpoint()
    config = checkpoint.model.config.to_json_string(use_diff=False) if checkpoint else None
    return digest(weights.hexdigest(), config, model.settings.model_dump(mode="json", exclude={"init_from"}))


def _bytes(tensor: torch.Tensor) -> memoryview:
    return tensor.detach().cpu().contiguous().reshape(-1).view(torch.uint8).numpy().data


class _AdaptersOff:
    def __init__(self, engine: Engine, task: UsesReference) -> None:
        self._engine, self._task = engine, task

    def __call__(self, batches: Sequence[Batch]) -> list[torch.Tensor]:
        with self._engine.evaluating(), self._engine.without_adapters():
            return [self._task.scores(self._engine(batch), batch) for batch in batches]


class _StartingWeights:
    def __init__(self, engine: Engine, task: UsesReference, run: RunFolder, recorded: dict[str, str]) -> None:
        self._engine, self._task = engine, task
        self._file, self._file_digest = run.path / REFERENCE, recorded["file"]
        libraries = [version(name) for name in ("torch", "transformers", "peft")]
        compute = engine.compute
        self._store = Store("reference", digest(recorded["model"], compute.precision, compute.device.type, libraries))
        self._scores: dict[str, float] = {}
        self._is_checked = False
        self._swap: ExitStack | None = None
        """It is open while the starting weights are in place."""

    def __call__(self, batches: Sequence[Batch]) -> list[torch.Tensor]:
        with self._restoring():
            scores = [list(map(self._scores.__getitem__, self._scored(batch))) for batch in batches]
        return [to_device(torch.tensor(values), self._engine.compute.device) for values in scores]

    def fill(self, prefetcher: Prefetcher, micro_batch_size: int | None, steps: int | None) -> None:
        """Ranks share the work, and each learns all scores, since another epoch deals the samples out anew."""
        with self._restoring():
            while True:
                try:
                    self._score_all(prefetcher, micro_batch_size, steps)
                    break
                except (RuntimeError, MemoryError) as error:
                    size = micro_batch_size or prefetcher.batching.batch_size or 64
                    if not is_out_of_memory(error) or size == 1 or self._engine.is_sharded:
                        raise
                self._engine.compute.release_memory()
                micro_batch_size = size // 2
        for scores in self._engine.ranks.gather(self._scores, patient=True):
            self._scores |= scores

    def _score_all(self, prefetcher: Prefetcher, micro_batch_size: int | None, most_steps: int | None) -> None:
        with (
            Progress("Scoring with the starting model", None if most_steps else prefetcher.samples.count) as progress,
            closing(prefetcher.steps(Position(), 1, micro_batch_size)) as steps,
        ):
            for step in islice(steps, most_steps):
                for batch in with_fillers(step, prefetcher)[0] if self._engine.is_sharded else step.batches:
                    self._scored(batch)
                progress.advance(step.size)

    def _scored(self, batch: Batch) -> list[str]:
        """Sees that each row has a score, and returns the rows' keys."""
        engine, keys = self._engine, self._keys(batch)
        stored = self._store.get([key for key in keys if key not in self._scores])
        self._scores |= {key: float(score) for key, score in stored.items()}
        lacks_some = not all(key in self._scores for key in keys)
        if engine.is_sharded:  # All ranks run a sharded model, or none does.
            lacks_some = bool(engine.ranks.add([lacks_some])[0])
        if lacks_some:
            self._put_in_place()
            with engine.evaluating():
                scores = self._task.scores(engine(batch), batch).tolist()
            new = {key: score for key, score in zip(keys, scores, strict=True) if key not in self._scores}
            self._scores |= new
            self._store.put({key: np.array(score) for key, score in new.items()})
        return keys

    def _keys(self, batch: Batch) -> list[str]:
        """Names each row by its tokens, labels and pixels, whatever its neighbours and its padding."""
        (text,) = self._engine.model.inputs.values()
        rows = Rows.of(batch, text, {key.removeprefix(text.prefix): batch.host(key) for key in batch})
        keys = []
        for row in range(len(rows)):
            content = xxhash.xxh3_128()
            for name, tensor in sorted(rows.alone(row).arguments.items()):
                content.update(f"{name}{list(tensor.shape)}".encode())
                content.update(_bytes(tensor))
            keys.append(content.hexdigest())
        return keys

    @contextmanager
    def _restoring(self) -> Iterator[None]:
        """Puts the trained weights back at its end, if the starting ones have taken their place."""
        try:
            yield
        finally:
            if self._swap:
                swap, self._swap = self._swap, None
                swap.close()

    def _put_in_place(self) -> None:
        if self._swap is None:
            starting, self._swap = self._read(), ExitStack()
            self._swap.enter_context(self._engine.replaced_weights(starting))

    def _read(self) -> dict[str, torch.Tensor]:
        if not (self._is_checked or (self._file.is_file() and file_digest(self._file) == self._file_digest)):
            message = "is missing or changed. It held the weights that the run started from, which are its reference."
            fix = "restore it from a copy. `predict`, `chat` and `export` do without it."
            raise SennitError("file-damaged", message, fix, Place(display(self._file)))
        self._is_checked = True
        return weight_files.read_tensors(self._file)
