"""Generates for a batch that is padded on the left, or for each row alone where that padding changes the scores."""

from functools import partial
from typing import Any

import torch
from torch.nn.utils.rnn import pad_sequence

from sennit.errors import SennitError, note
from sennit.memory import is_out_of_memory
from sennit.models.unpadded.body import PackedBody, model_failure
from sennit.models.unpadded.proof import failure, on_trial
from sennit.models.unpadded.routes import Route
from sennit.models.unpadded.rows import Rows, joined
from sennit.models.unpadded.selections import SELECTS_TOKENS, watched
from sennit.models.unpadded.trials import Kind, trial_rows

_TRIED_STEPS = 2
"""The first reads the prompt, and the second the cache."""


class Generation:
    def __init__(self, body: PackedBody) -> None:
        self._body, self._model = body, body.runner.model
        self._takes_padding: dict[Kind, bool] = {}
        self._uses_cache: bool | None = None

    def __call__(self, rows: Rows, **options: Any) -> torch.Tensor:
        """Returns each row's new tokens, padded on the right."""
        self._body.runner.hooks.as_written()
        try:
            if rows.is_real.all() or not rows.is_separable or self._is_proved(rows):
                return self._new_tokens(rows, options)
            answers = [answer for row in range(len(rows)) for answer in self._new_tokens(rows.alone(row), options)]
        except Exception as error:
            if isinstance(error, SennitError) or is_out_of_memory(error):
                raise
            if isinstance(error, TypeError) and "multiple values for keyword argument" in str(error):  # As in BLIP.
                message = f"{self._body.runner.name} has a `generate` of its own, which takes no stop or pad token."
                raise SennitError("model-unfit", message, "export the model, and generate in transformers.") from error
            raise model_failure(self._body.runner.name, Route.PADDED, error) from error
        return pad_sequence(answers, batch_first=True, padding_value=self._body.pad_id)

    def _generate(self, rows: Rows, **options: Any) -> Any:
        """Some architectures raise with a cache, and can only read the whole row again for each token."""
        generate = partial(self._model.generate, **rows.arguments, pad_token_id=self._body.pad_id, **options)
        if self._uses_cache is not None:
            return generate(use_cache=self._uses_cache)
        try:
            output, self._uses_cache = generate(use_cache=True), True
            return output
        except Exception as error:
            if isinstance(error, SennitError) or is_out_of_memory(error):
                raise
            message = f"{self._body.runner.name} generates without a cache, which raises {type(error).__name__}."
        # A streamer has had the prompt already. Its owner takes the rest from the finished answer.
        output, self._uses_cache = generate(use_cache=False, streamer=None), False
        note("runs-padded", f"{message} The results are the same, only slower.")
        return output

    def _new_tokens(self, rows: Rows, options: dict[str, Any]) -> torch.Tensor:
        return self._generate(rows, **options)[:, rows.mask.shape[1] :]

    def _is_proved(self, rows: Rows) -> bool:
        kind = Kind.of(rows, self._body.max_length)
        if any(passed and known.covers(kind) for known, passed in self._takes_padding.items()):
            return True
        if kind not in self._takes_padding:
            cause = self._objection(trial_rows(rows, max(kind.reach - _TRIED_STEPS, int(rows.lengths.max()))))
            if cause and all(self._takes_padding.values()):
                message = f"{self._body.runner.name} generates for one row at a time, since {cause}."
                note("runs-padded", f"{message} The results are the same, only slower.")
            self._takes_padding[kind] = cause is None
        return self._takes_padding[kind]

    def _objection(self, rows: list[Rows]) -> str | None:
        token = int(rows[0].ids[0, -1])
        with on_trial(self._model, rows[0].device) as tolerance:
            try:
                parts, selects_tokens = watched(lambda row: self._scores(row, token), rows)
                if selects_tokens:
                    return SELECTS_TOKENS
                found = self._scores(joined(rows, self._body.pad_id, left=True), token)
            except Exception as error:  # An architecture may object to padding in any way.
                return failure(Route.PADDED, error)
        return None if tolerance.allows([torch.cat(parts)], [found]) else "padding would change its output"

    def _scores(self, rows: Rows, token: int) -> torch.Tensor:
        """Gives [batch, steps, vocabulary]. Every row goes on with `token`, so that a tie cannot part two runs."""
        output = self._generate(
            rows,
            max_new_tokens=_TRIED_STEPS,
            do_sample=False,
            num_beams=1,
            eos_token_id=None,
            prefix_allowed_tokens_fn=lambda row, ids: [token],
            output_logits=True,
            return_dict_in_generate=True,
        )
        return torch.stack(output.logits, 1)
