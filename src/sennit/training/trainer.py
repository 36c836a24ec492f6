"""The training loop."""

import math
import time
from collections.abc import Callable, Generator, Iterator, Mapping, Sequence
from contextlib import closing, nullcontext
from dataclasses import asdict, dataclass, field
from statistics import fmean

import torch

from sennit.data.loading.bottleneck import slowest_part
from sennit.data.loading.ledger import Ledger
from sennit.data.loading.prefetcher import Position, Prefetcher, Step
from sennit.errors import Interrupted, SennitError, log, note, warn
from sennit.hashing import number
from sennit.memory import is_out_of_memory
from sennit.progress import Progress, console
from sennit.tasks import Task
from sennit.training import nonfinite
from sennit.training.callbacks import Callback
from sennit.training.checkpoints import Checkpoints
from sennit.training.choosing import is_better, reaches
from sennit.training.deadline import Deadline
from sennit.training.engine import Engine
from sennit.training.evaluation import Evaluation, evaluate, require_fitting_metrics, seconds_per_row, with_fillers
from sennit.training.meter import Meter, metrics_line, speed_text
from sennit.training.optimizer import ScheduleSettings
from sennit.training.run_folder import RunFolder
from sennit.training.settings import TrainerSettings
from sennit.training.signals import stop_requests

_SECONDS_BETWEEN_SAVES, _SECONDS_TO_REPORT = 900, 2
_FIRST_LOSS_SCALE, _STEPS_BEFORE_SCALING_UP = 2.0**16, 2000
_STARVED_SHARE, _STARVED_AFTER_SECONDS = 0.5, 20


@dataclass
class State:
    """All that a resume needs, beside the weights and the optimizer."""

    step: int = 0
    position: Position = field(default_factory=Position)
    best_step: int | None = None
    best_metrics: dict[str, float] = field(default_factory=dict)
    evaluations_since_best: int = 0
    reached: dict[str, float] = field(default_factory=dict)
    """The `trainer.stop_at` that val has met, if it has."""
    loss_scale: float = _FIRST_LOSS_SCALE
    steps_at_scale: int = 0
    unlogged: list[dict[str, float]] = field(default_factory=list)


@dataclass
class Trainer:
    settings: TrainerSettings
    schedule: ScheduleSettings
    seed: int
    total_steps: int
    engine: Engine
    optimizer: torch.optim.Optimizer
    task: Task
    prefetchers: Mapping[str, Prefetcher]
    ledgers: Mapping[str, Ledger]
    folder: RunFolder
    save_model: Callable[[int], None]
    callbacks: Sequence[Callback] = ()
    deadline: Deadline = field(default_factory=Deadline)

    def __post_init__(self) -> None:
        self.ranks, self.timeline = self.engine.ranks, self.engine.timeline
        self.meter = Meter(self.timeline)
        self.checkpoints = Checkpoints(self.folder.checkpoints, self.engine, self.optimizer, self.settings.keep)
        stored = self.checkpoints.restore()
        self.state = State(**{key: stored[key] for key in asdict(State()) if key in stored}) if stored else State()
        self.state.position = Position(*self.state.position)
        skipped = self.ranks.on_first(self.folder.skipped)
        for key in self._keys("train"):
            rows = [row for row in skipped if row["split"] == key]
            self.ledgers[key].restore(rows, self.prefetchers[key].samples.is_bad)
        limits = [self.settings.micro_batch_size, self.ranks.on_first(lambda: self.folder.micro_batch_limit)]
        self.micro_batch_size = min((size for size in limits if isinstance(size, int)), default=None)
        self.best: Evaluation | None = None
        self.is_out_of_time, self._seconds_per_row, self._seconds_to_save = False, 0.0, 1.0
        self._saved_at, self._has_warned_of_waiting = time.monotonic(), False

    def fit(self) -> None:
        state, settings = self.state, self.settings
        self.ranks.on_first(lambda: self.folder.rewind(state.step, self.ledgers))
        self._try_added_metrics()
        for task, scored in self._scored() if self.deadline.is_set else ():
            seconds = seconds_per_row(self.engine, task, scored, self.micro_batch_size)
            self._seconds_per_row = max(self._seconds_per_row, seconds)
        self.engine.model.train()
        with (
            stop_requests() as stop_requested,
            Progress("Training", self.total_steps, state.step, lines=False) as progress,
            closing(self._steps()) as steps,
        ):
            for step, row in steps:
                state.step, state.position = state.step + 1, step.following
                state.unlogged.append(row)
                self._notify("on_step", state.step)
                is_overdue = not settings.save_every and time.monotonic() - self._saved_at > _SECONDS_BETWEEN_SAVES
                signals = [stop_requested.is_set(), is_overdue, len(step.skipped), self._is_time_short()]
                must_stop, must_save, bad_rows, is_time_short = self.ranks.add(signals)
                if bad_rows:
                    self._account_for(step)
                self.is_out_of_time = bool(is_time_short) and state.step < self.total_steps
                is_last = state.step == self.total_steps or self.is_out_of_time
                if is_last or state.step % settings.log_every == 0:
                    self._log(progress)
                progress.advance(note=f"loss {row['loss']:.4f}  {speed_text(step.size / self.meter.last_seconds)}")
                is_due = state.step % settings.eval_every == 0 if settings.eval_every else step.ends_epoch
                if evaluates := is_due or is_last:
                    self._evaluate()
                saves = state.step % settings.save_every == 0 if settings.save_every else evaluates or must_save
                if saves or must_stop or self.is_done:
                    self._save()
                if must_stop and not self.is_done:
                    raise Interrupted(
                        "interrupted", f"stopped and saved after step {state.step}.", "the same command resumes it."
                    )

    def _try_added_metrics(self) -> None:
        """Refuses a metric that does not fit the task before the first step, and not at the first evaluation."""
        for task, prefetcher in self._scored():
            generated = task.answer_scoring.metrics if task.answer_scoring else {}  # They are tried on answers.
            if task.added_metrics.keys() - generated.keys():
                require_fitting_metrics(self.engine, task, prefetcher, self.micro_batch_size)

    def _scored(self) -> Iterator[tuple[Task, Prefetcher]]:
        """Yields the task with the first split that it is scored on, if there is one."""
        if prefetcher := self.prefetchers.get("val", self.prefetchers.get("test")):
            yield self.task, prefetcher

    def _keys(self, split: str) -> list[str]:
        """Lists a split's keys in `prefetchers` and `ledgers`. With several sets they are `set/split`."""
        return [key for key in self.prefetchers if key.rpartition("/")[2] == split]

    def has_split(self, split: str) -> bool:
        return bool(self._keys(split))

    @property
    def is_done(self) -> bool:
        patience = self.settings.patience
        has_stalled = bool(patience and self.state.evaluations_since_best >= patience)
        return self.state.step >= self.total_steps or has_stalled or self.has_reached_goal or self.is_out_of_time

    @property
    def has_reached_goal(self) -> bool:
        return self.state.reached == self.settings.stop_at != {}

    def _seconds_to_score(self, split: str) -> float:
        return self._seconds_per_row * sum(len(self.prefetchers[key].samples) for key in self._keys(split))

    def seconds_to_conclude(self) -> float:
        """Estimates the time for scoring the best model, and for the report."""
        passes = 1 + bool(self.task.decided_on_val)
        return passes * self._seconds_to_score("val") + self._seconds_to_score("test") + _SECONDS_TO_REPORT

    def _is_time_short(self) -> bool:
        """Says whether one more step, and an evaluation that it may bring, would leave too little to end with."""
        to_stop = self._seconds_to_score("val") + 2 * self._seconds_to_save
        return self.deadline.left() < self.meter.last_seconds + 2 * to_stop + self.seconds_to_conclude()

    def _steps(self) -> Generator[tuple[Step, dict[str, float]]]:
        """Makes each update, with smaller micro-batches if memory runs out."""
        while not self.is_done:
            step = None
            with closing(self._loaded_steps()) as steps:
                try:
                    for step in self.meter.timed(steps):
                        row = self._update(step)
                        self.meter.add(step)
                        yield step, row
                        if self.is_done:
                            return
                    raise SennitError("source-empty", "the training split gives no more steps.", "check the source.")
                except (RuntimeError, MemoryError) as error:
                    if step is None or not is_out_of_memory(error):
                        raise
            self._shrink(self._largest_micro_batch(step))

    def _loaded_steps(self) -> Generator[Step]:
        return self.prefetchers["train"].steps(self.state.position, None, self.micro_batch_size)

    def _largest_micro_batch(self, step: Step) -> int:
        return -(-step.size // (self.ranks.size * step.slots))

    def _backward(self, step: Step) -> dict[str, torch.Tensor]:
        """Leaves the step's gradients in the model, and returns this rank's share of each loss term."""
        return self.task.step(self.engine.step(*with_fillers(step, self.prefetchers["train"])))

    def _losses(self, step: Step, terms: Mapping[str, float]) -> dict[str, float]:
        """Returns `loss`, and what else is logged of it."""
        named = {f"{term}_loss": value for term, value in terms.items()} if len(terms) > 1 else {}
        return {"loss": self.task.total(terms), **named}

    def _not_finite(self, step: Step, losses: Mapping[str, float]) -> SennitError:
        prefetcher, number = self.prefetchers["train"], self.state.step + 1
        return nonfinite.explain(self.engine, self.task, prefetcher, step.batches, number, losses["loss"])

    def _update(self, step: Step) -> dict[str, float]:
        engine, state = self.engine, self.state
        is_scaled = engine.compute.precision == "fp16"
        while True:
            engine.compute.seed(number(self.seed, state.step, self.ranks.rank) >> 1)
            engine.loss_scale = state.loss_scale if is_scaled else 1.0
            self.optimizer.zero_grad()
            self.timeline.switch("forward")
            # A compiled block would be compiled again under the counter.
            with nullcontext() if self.settings.compile else self.meter.counting_flops(step):
                shares = self._backward(step)
            self.timeline.switch("optimizer")
            engine.drop_unused_gradients()
            # The one place in a step where the host waits for the device.
            norm, *values = torch.stack([engine.gradient_norm().float(), *shares.values()]).tolist()
            losses = self._losses(step, dict(zip(shares, self.ranks.add(values), strict=True)))
            loss = losses["loss"]
            if math.isfinite(loss) and math.isfinite(norm):
                break
            if not (is_scaled and math.isfinite(loss) and state.loss_scale > 1):
                raise self._not_finite(step, losses)
            state.loss_scale, state.steps_at_scale = state.loss_scale / 4, 0  # The step is repeated, not skipped.
        state.steps_at_scale += 1
        if is_scaled and state.steps_at_scale % _STEPS_BEFORE_SCALING_UP == 0:
            state.loss_scale *= 2
        limit = self.settings.max_grad_norm
        engine.scale_gradients((min(1.0, limit / (norm + 1e-6)) if limit else 1.0) / engine.loss_scale)
        for group in self.optimizer.param_groups:
            group["lr"] = group["peak_lr"] * self.schedule.factor(state.step + 1, self.total_steps)
        self._apply()
        self.timeline.switch("other")
        return losses | {"grad_norm": norm}

    def _apply(self) -> None:
        try:
            self.optimizer.step()
        except (RuntimeError, MemoryError) as error:
            if not is_out_of_memory(error):
                raise
            # Some weights may have moved already, so the step cannot be tried again.
            fix = "use LoRA, freeze an encoder, or set trainer.strategy=fsdp with more processes."
            raise SennitError("out-of-memory", "the optimizer's state does not fit in memory.", fix) from error

    def _shrink(self, size: int) -> None:
        self.optimizer.zero_grad()
        self.engine.compute.release_memory()
        if size == 1:
            fix = "set trainer.activation_checkpointing=true, or use LoRA, a lower max_length or trainer.strategy=fsdp."
            raise SennitError(
                "out-of-memory", f"a single sample of step {self.state.step + 1} does not fit in memory.", fix
            )
        self.folder.micro_batch_limit = self.micro_batch_size = -(-size // 2)
        message = (
            f"memory ran out with {size} samples at once. Steps stay the same, in parts of {self.micro_batch_size}."
        )
        if self.ranks.size > 1:  # The others are in the middle of the step, and cannot be called back.
            raise SennitError(
                "out-of-memory", f"on rank {self.ranks.rank}, {message}", "the same command resumes that way."
            )
        note("micro-batch-shrunk", message)

    def _account_for(self, step: Step, key: str = "train") -> None:
        ledger = self.ledgers[key]
        if new := ledger.add(bad for part in self.ranks.gather(step.skipped) for bad in part):
            self.ranks.on_first(lambda: self.folder.add_skipped(key, ledger.entries(new)))
        ledger.enforce()

    def _record(self, split: str, values: Mapping[str, float]) -> None:
        row = {"step": self.state.step, "split": split, **values}
        if self.ranks.is_first:
            self.folder.log(row)
        self._notify("on_metrics", row)

    def _log(self, progress: Progress) -> None:
        rows, self.state.unlogged = self.state.unlogged, []
        keys = dict.fromkeys(key for row in rows for key in row)  # A step may lack one of several sets.
        means = {key: fmean(row[key] for row in rows if key in row) for key in keys}
        speed, meter = self.meter.take(), self.meter
        self._record("train", means | {"lr": self.optimizer.param_groups[0]["lr"], **speed})
        if not console().is_terminal:
            line = f"step {self.state.step}/{self.total_steps}  loss {means['loss']:.4f}"
            line += "".join(f"  {key} {value:.4f}" for key, value in means.items() if key.endswith("/loss"))
            log.info("%s  %s  %s", line, speed_text(speed["samples_per_s"]), progress.time_left())
        is_starved = meter.elapsed > _STARVED_AFTER_SECONDS and meter.waited > _STARVED_SHARE * meter.elapsed
        if is_starved and not self._has_warned_of_waiting:
            self._has_warned_of_waiting = True
            prefetchers = (self.prefetchers[key] for key in self._keys("train"))
            cause, fix = slowest_part(max(prefetchers, key=lambda loader: sum(loader.samples.seconds.values())))
            message = f"the model waits for data {meter.waited / meter.elapsed:.0%} of the time, and {cause}."
            warn("data-starved", message, f"{fix}.")

    def evaluate(self, split: str) -> Evaluation:
        try:
            return evaluate(self.engine, self.task, self.prefetchers[split], self.ledgers[split], self.micro_batch_size)
        finally:
            if self.ranks.is_first:
                self.folder.save_ledgers(self.ledgers)

    def _evaluate(self) -> None:
        state = self.state
        if self.has_split("val"):
            started = time.monotonic()
            with self.timeline.during("evaluation"):
                result = self.evaluate("val")
            self._seconds_per_row = (time.monotonic() - started) / len(result.rows)
            self._record("val", result.metrics)
            if self.settings.monitor in result.measurements.keys() - result.metrics.keys():
                message = f'trainer.monitor is "{self.settings.monitor}", which has no value on val. The loss decides.'
                warn("metric-undefined", message, "have the metric return a number, or give val rows that define it.")
            if (goal := self.settings.stop_at) and reaches(result, goal):
                state.reached = dict(goal)
            monitors = self.settings.monitor, self.task.monitor
            is_best = not state.best_metrics or is_better(result, state.best_metrics, *monitors)
            log.info("step %d  val: %s%s", state.step, metrics_line(result.metrics), "  (best)" * is_best)
            state.evaluations_since_best = 0 if is_best else state.evaluations_since_best + 1
            if not is_best:
                return
            self.best, state.best_metrics = result, result.metrics
        state.best_step = state.step
        with self.timeline.during("saving"):
            self.save_model(state.step)

    def _save(self) -> None:
        self.optimizer.zero_grad()
        started = time.monotonic()
        with self.timeline.during("saving"):
            path = self.checkpoints.save(asdict(self.state))
        self.ranks.on_first(lambda: self.folder.update(step=self.state.step, best_step=self.state.best_step))
        self._saved_at = time.monotonic()
        self._seconds_to_save = self._saved_at - started
        self._notify("on_checkpoint", self.state.step, path)

    def _notify(self, event: str, *arguments: object) -> None:
        for callback in self.callbacks:
            getattr(callback, event)(*arguments)
