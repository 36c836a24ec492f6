"""Direct preference optimisation (Rafailov et al., 2023), with the loss of TRL's DPOTrainer."""

import math
from collections.abc import Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import replace
from typing import Annotated, Any

import pydantic
import torch
import torch.nn.functional as F

from sennit.batch import IGNORE, Batch
from sennit.data.fields.base import Field
from sennit.data.fields.preferences.field import PairField
from sennit.metrics.base import Rows
from sennit.metrics.rewards import ChosenReward, RejectedReward, RewardAccuracy, RewardMargin
from sennit.metrics.rows import EvaluationRow
from sennit.tasks.base import Forward, Outputs, Task, TrainStep
from sennit.tasks.reference import Reference
from sennit.tasks.router_loss import RouterLoss
from sennit.tasks.sft import Sft

_REFERENCE = "reference"


class _WithReference:
    """Adds the reference's scores to the output. They are made first, since that may change the weights for a while."""

    def __init__(self, model: Forward, reference: Reference | None, batches: Sequence[Batch]) -> None:
        self._model = model
        self._scores = dict(zip(map(id, batches), reference(batches), strict=True)) if reference else {}

    def __call__(self, batch: Batch) -> Outputs:
        return {**self._model(batch), _REFERENCE: self._scores.get(id(batch))}

    def without_adapters(self) -> AbstractContextManager[None]:
        return self._model.without_adapters()


class Dpo(Sft):
    """It predicts as `sft` does. A batch has two rows for each pair, the chosen one first."""

    class Settings(Sft.Settings):
        beta: Annotated[float, pydantic.Field(gt=0, allow_inf_nan=False)] = 0.1
        """The higher it is, the closer the model stays to the one that the run starts from."""

    settings: Settings
    default_fields = {"pair": {"type": "pair"}}
    field_types = {"chat": "pair"}
    default_metrics = {
        "reward_accuracy": RewardAccuracy(),
        "reward_margin": RewardMargin(),
        "chosen_reward": ChosenReward(),
        "rejected_reward": RejectedReward(),
    }
    uses_dropout = False

    def __init__(self, settings: Settings, fields: Mapping[str, Field]) -> None:
        self.settings, self.fields = settings, fields
        self.fields_of(PairField, "pair: {max_length: 1024}")
        super().__init__(settings, fields)
        self.heads = {"logits": replace(self._tokens, scored=True)}
        self.reference: Reference | None = None

    def generation_options(self, **options: Any) -> dict[str, Any]:
        return {key: value for key, value in super().generation_options(**options).items() if key != "beta"}

    def scores(self, output: Outputs, batch: Batch) -> torch.Tensor:
        """Returns the log-probability of each row's answer."""
        lengths = (self._next_tokens(batch) != IGNORE).sum(1).tolist()
        return -torch.stack([losses.sum() for losses in output["logits"].losses.split(lengths)])

    def _rewards(self, output: Outputs, batch: Batch) -> torch.Tensor:
        """Returns [pairs, 2]. A model without a reference is untrained, and so is its own."""
        scores, reference = self.scores(output, batch), output.get(_REFERENCE)
        return self.settings.beta * (scores - (scores.detach() if reference is None else reference)).view(-1, 2)

    def counts(self, batch: Batch) -> dict[str, float]:
        return {"loss": len(batch.samples)}

    def losses(self, output: Outputs, batch: Batch) -> dict[str, torch.Tensor]:
        chosen, rejected = self._rewards(output, batch).unbind(1)
        return {"loss": -F.logsigmoid(chosen - rejected).sum()}

    def step(self, step: TrainStep) -> dict[str, torch.Tensor]:
        """A mixture's router loss is a second term, beside which the first is called `preference`."""
        router = RouterLoss(replace(step, model=_WithReference(step.model, self.reference, step.batches)))
        shares = Task.step(self, router.step)
        return shares if router.share is None else {"preference": shares["loss"], "router": router.share}

    def untrained_loss(self) -> float:
        return math.log(2)

    def chance_scores(self, rows: Rows) -> dict[str, float]:
        return {"reward_accuracy": 0.5}

    def evaluation_step(self, model: Forward, batch: Batch) -> tuple[list[EvaluationRow], dict[str, torch.Tensor]]:
        return super().evaluation_step(_WithReference(model, self.reference, [batch]), batch)

    def evaluation_rows(self, output: Outputs, batch: Batch) -> list[EvaluationRow]:
        rewards = self._rewards(output, batch).double()
        confidences = (rewards[:, 1] - rewards[:, 0]).abs().sigmoid().tolist()
        return [
            EvaluationRow(rewards=(chosen, rejected), score=float(chosen > rejected), confidence=confidence)
            for (chosen, rejected), confidence in zip(rewards.tolist(), confidences, strict=True)
        ]
