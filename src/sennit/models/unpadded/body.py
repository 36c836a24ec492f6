"""Runs a transformers model by the fastest route that is proved for the batch at hand.

A first trial on made-up rows rules out what the architecture cannot do. After that, each new kind of batch is tried on
its own rows when it first comes, in training, evaluation and prediction alike. A trial costs about as much as training
on three rows.
"""

from collections.abc import Sequence
from typing import TYPE_CHECKING

import torch

from sennit.batch import Input
from sennit.errors import SennitError, first_line, note
from sennit.memory import is_out_of_memory
from sennit.models.unpadded.hooks import position_offset
from sennit.models.unpadded.proof import Proof, Verdict, failure, on_trial
from sennit.models.unpadded.routes import Outputs, Purpose, Route, Runner
from sennit.models.unpadded.rows import Rows
from sennit.models.unpadded.trials import Kind, made_up_rows, trial_rows
from sennit.ranks import ALONE, Ranks

if TYPE_CHECKING:
    from transformers import PreTrainedModel

_HOST = torch.device("cpu")


class PackedBody:
    """It takes no shortcut until `pack_if_safe` is called."""

    def __init__(
        self, model: "PreTrainedModel", body: "PreTrainedModel", purpose: Purpose, name: str, text: Input
    ) -> None:
        """`body` is the part of `model` that turns tokens into states, and may be all of it."""
        self.body, self.runner, self.pad_id = body, Runner(model, body, purpose, name), text.pad_id or 0
        self.verdicts: dict[Kind, Route] = {}
        """The route for each kind of batch that has been met."""
        self.why_padded: str | None = None
        """What stood in the way of packing in the first trial."""
        self.shares_prefixes = True
        """False makes rows that begin alike cost what any others would."""
        self._fastest, self.ranks = Route.PADDED, ALONE
        self._told: set[bool] = set()
        positions = getattr(body.config, "max_position_embeddings", None) or 0
        limits = [limit for limit in (text.max_length or 0, positions - position_offset(body)) if limit > 0]
        self.max_length = min(limits, default=None)

    @property
    def packed(self) -> bool:
        """Whether it runs packed: on some batch so far, or by the first trial if there has been none."""
        return min(self.verdicts.values(), default=self._fastest) <= Route.PACKED

    def set_packed(self, packed: bool) -> None:
        """False leaves the model as transformers wrote it, to be called or saved directly."""
        self._fastest, self.verdicts = Route.SHARED if packed else Route.PADDED, {}
        self.runner.hooks.as_written()

    def pack_if_safe(self) -> None:
        runner = self.runner
        if runner.model.config.is_encoder_decoder and runner.purpose != "states":
            self._fastest, cause = Verdict(Route.PADDED, "only a text encoder or a decoder can be packed")
        else:
            table = runner.model.get_input_embeddings().weight
            rows = [row.to(table.device) for row in made_up_rows(len(table), self.pad_id)]
            with on_trial(runner.model, table.device) as tolerance:
                proof = Proof(runner, rows, self.pad_id, tolerance)
                self._fastest, cause = proof.verdict(runner.routes(has_media=False)[:-1], swaps_neighbours=True)
            runner.hooks.as_written()
        if cause:
            self.why_padded = f"{runner.name} runs padded, since {cause}"
            self._tell(Verdict(self._fastest, cause))

    def shard_among(self, ranks: Ranks) -> None:
        """Sharded layers are gathered for every pass, so from now on all ranks make the same passes."""
        self._fastest, self.verdicts = ranks.gather((self._fastest, self.verdicts))[0]
        self.ranks = ranks

    def __call__(self, rows: Rows) -> Outputs:
        if torch.compiler.is_exporting():  # A traced model cannot look at values.
            return self.runner.run(rows, Route.NARROWED if self.runner.pools_last else Route.PADDED)
        if self.ranks.size > 1:
            return self._run_in_step(rows)
        is_unpadded = len(rows) == 1 and rows.is_real.all()
        if not rows.is_separable or (is_unpadded and rows.positions is None and not self.runner.model.training):
            return self._run(rows, None, Route.PADDED)
        kind = Kind.of(rows, self.max_length)
        if not self._is_decided(kind):
            self._decide(kind, trial_rows(rows, kind.reach))
        return self._run(rows, kind, self._route(kind, rows))

    def _routes(self, kind: Kind) -> list[Route]:
        return [route for route in self.runner.routes(any(kind.media)) if route >= self._fastest]

    def _is_decided(self, kind: Kind) -> bool:
        if kind not in self.verdicts:
            fastest = self._routes(kind)[0]
            if any(route == fastest and known.covers(kind) for known, route in self.verdicts.items()):
                self.verdicts[kind] = fastest
        return kind in self.verdicts

    def _decide(self, kind: Kind, rows: Sequence[Rows]) -> None:
        with on_trial(self.runner.model, rows[0].device, is_sharded=self.ranks.size > 1) as tolerance:
            proof = Proof(self.runner, rows, self.pad_id, tolerance)
            if self.runner.purpose == "next_tokens" and all(known.media != kind.media for known in self.verdicts):
                proof.require_causality()
            verdict = proof.verdict(self._routes(kind))
        verdict = max(self.ranks.gather(verdict), key=lambda verdict: verdict.route)
        self.verdicts[kind] = verdict.route
        self._tell(verdict, kind)

    def _route(self, kind: Kind, rows: Rows) -> Route:
        route = self.verdicts[kind] if self.shares_prefixes else max(self.verdicts[kind], Route.PACKED)
        return route if route <= Route.PACKED or rows.pads_right else Route.ALONE  # No trial pads on the left.

    def _run(self, rows: Rows, kind: Kind | None, route: Route) -> Outputs:
        """A route can still raise on a later batch, or only in training. It then gives way to the next plain one."""
        try:
            return self.runner.run(rows, route)
        except Exception as error:
            if isinstance(error, SennitError) or is_out_of_memory(error):
                raise
            if kind is None or route == Route.ALONE:
                raise model_failure(self.runner.name, route, error) from error
            verdict = Verdict(Route(max(Route.PADDED, route + 1)), failure(route, error))
        outputs = self._run(rows, kind, verdict.route if rows.pads_right else Route.ALONE)
        if self.verdicts[kind] < verdict.route:
            self.verdicts[kind] = verdict.route
            self._tell(verdict, kind)
        return outputs

    def _run_in_step(self, rows: Rows) -> Outputs:
        """Every rank tries the rows of the one that met a new kind. These few values travel on the host."""
        kind = Kind.of(rows, self.max_length)
        batches = self.ranks.gather((kind, len(rows)))
        for rank, (met, _) in enumerate(batches):
            if not self._is_decided(met):
                offered = [row.to(_HOST) for row in trial_rows(rows, met.reach)] if rank == self.ranks.rank else []
                self._decide(met, [row.to(rows.device) for row in self.ranks.gather(offered)[rank]])
        if all(self.verdicts[met] != Route.ALONE for met, _ in batches):
            return self._run(rows, None, self.verdicts[kind])
        outputs = self._run(rows, None, Route.ALONE)
        for _ in range(max(count for _, count in batches) - len(rows)):
            idle = self._run(rows.alone(0), None, Route.ALONE)
            nothing = sum(tensor[..., :0].sum() for tensor in idle if tensor is not None)
            outputs = Outputs(*(None if tensor is None else tensor + nothing for tensor in outputs))
        return outputs

    def _tell(self, verdict: Verdict, kind: Kind | None = None) -> None:
        is_alone = verdict.route == Route.ALONE
        if verdict.cause and is_alone not in self._told:
            self._told.add(is_alone)
            how = ("runs one row at a time" if is_alone else "runs padded") + (f" for {kind}" if kind else "")
            message = f"{self.runner.name} {how}, since {verdict.cause}. The results are the same, only slower."
            note("runs-padded", message)


def model_failure(name: str, route: Route, error: Exception) -> SennitError:
    raised = f"{type(error).__name__}: {first_line(error)[:300].rstrip('.')}"
    if route < Route.PADDED:
        return SennitError("model-failed", f"{name} raised {raised}.", "set data.layout=padded.")
    message = f"{name}, called as transformers wrote it, raised {raised}."
    fix = "check that the model suits the task and takes these rows, or choose another. --debug shows the traceback."
    return SennitError("model-failed", message, fix)
