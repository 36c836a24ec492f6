"""Loss and accuracy over the labelled tokens of a batch, from their scores or their logits."""

from collections.abc import Mapping

import torch

from sennit.batch import IGNORE, Batch, to_device
from sennit.config.settings import as_list
from sennit.data.fields.base import Field
from sennit.data.fields.text.tokenizer import Tokenizer
from sennit.data.fields.text.tokens import TokenField
from sennit.errors import warn
from sennit.metrics.rows import EvaluationRow
from sennit.models.heads.token_scores import TokenScores, scores_of_logits

_GUESSES = 5


def report_targets(task: str, fields: Mapping[str, Field]) -> None:
    """Warns of each target field: the text is its own target, so a label takes no part in the loss."""
    for name, field in fields.items():
        if field.is_target:
            message = f'the task {task} learns from the text alone, and not from the field "{name}".'
            warn("field-unused", message, f"remove it (data.fields.{name}=false), or use the task classify.")


def _scores(output: TokenScores | torch.Tensor, labels: torch.Tensor, with_hits: bool) -> TokenScores:
    """`labels` is [batch, length] on the host, where choosing among them makes nobody wait for a GPU."""
    if isinstance(output, TokenScores):
        return output
    return scores_of_logits(output, to_device(labels[labels != IGNORE], output.device), with_hits)


def token_loss(output: TokenScores | torch.Tensor, labels: torch.Tensor) -> torch.Tensor:
    """Returns the sum over the labelled tokens."""
    return _scores(output, labels, with_hits=False).losses.sum()


def token_rows(output: TokenScores | torch.Tensor, labels: torch.Tensor) -> list[EvaluationRow]:
    """Returns each sample's number of labelled tokens, with their hits and their loss."""
    scores, lengths = _scores(output, labels, with_hits=True), (labels != IGNORE).sum(1).tolist()
    assert scores.hits is not None
    hits, losses = scores.hits.cpu().split(lengths), scores.losses.detach().cpu().double().split(lengths)
    rows = []
    for row_hits, row_losses in zip(hits, losses, strict=True):
        rows.append(EvaluationRow(tokens=len(row_hits), hits=int(row_hits.sum()), token_loss=float(row_losses.sum())))
    return rows


def label_masks(field: TokenField, batch: Batch) -> torch.Tensor:
    """Makes the mask tokens of a batch its labels, and marks them. A mask that was cut off gets a warning."""
    ids, mask_id = batch.host(field.key("input_ids")), field.tokenizer.ids["mask"]
    is_mask = ids == mask_id
    batch[field.key("labels")] = ids.masked_fill(~is_mask, IGNORE)
    for sample, count in zip(batch.samples, is_mask.sum(1).tolist(), strict=True):
        texts = as_list(field.variant_for(sample).texts(sample)) if mask_id is not None else []
        if sum(text.count(field.tokenizer.whole.id_to_token(mask_id)) for text in texts) > count:
            message = f"a mask stands after the {field.max_length} tokens that are kept, and gets no guess."
            warn("text-truncated", message, "shorten the text before it.", sample.place)
    return is_mask


def guesses_for_masks(
    logits: torch.Tensor, is_mask: torch.Tensor, tokenizer: Tokenizer, top_k: int | None = None
) -> list[list[dict[str, float]]]:
    """Returns for each row the likeliest tokens at each of its masks. `logits` has a row for each mask."""
    best = logits.float().softmax(1).topk(min(top_k or _GUESSES, logits.shape[1]))
    guesses = iter(zip(best.indices.tolist(), best.values.tolist(), strict=True))

    def named(numbers: list[int], probabilities: list[float]) -> dict[str, float]:
        return {tokenizer.whole.decode([n], False).strip(): p for n, p in zip(numbers, probabilities, strict=True)}

    return [[named(*next(guesses)) for _ in range(count)] for count in is_mask.sum(1).tolist()]
