"""What can be wrong with a user's own sentence pairs: labels the wrong way round, and sentences paired with themselves.

Which label the true successors have is judged by the model's next-sentence head if that is trained, and otherwise by
the pairs. Where neither gives evidence, nothing is said.
"""

import math
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np
import torch

from sennit.batch import IGNORE
from sennit.data.fields.text.sentence_pairs import NEXT, NOT_NEXT
from sennit.doctor.user_loop.trial import forward_parameters, unwrapped
from sennit.errors import Finding, Severity, quote

PAIRS = 512
"""How many are drawn."""
_PAIRS_THROUGH_THE_MODEL = 256
_SIGNIFICANT = 3.5
"""Standard errors. Chance goes this far in one direction once in 4,000 tries."""
_LEAST_OF_A_KIND = 8
_KEY = "next_sentence_label"
_INPUTS = ("input_ids", "attention_mask", "token_type_ids")

Sentence = tuple[int, ...]


class _Pair(NamedTuple):
    first: Sentence
    second: Sentence
    label: int
    inputs: dict[str, torch.Tensor]
    """For the model, without padding, and with masked tokens put back."""


def has_next_sentence_head(model: Any) -> bool:
    return _KEY in forward_parameters(model) or type(unwrapped(model)).__name__.endswith("ForNextSentencePrediction")


def inspect(batches: list[Any], model: Any, tokenizer: Any) -> Iterator[Finding]:
    has_head = has_next_sentence_head(model)
    pairs = [pair for batch in batches for pair in _pairs(batch, tokenizer, has_head)]
    doubled = [pair for pair in pairs if pair.first == pair.second]
    if len(doubled) > 0.01 * len(pairs):  # Real text repeats a sentence now and then.
        example = f", such as {quote(tokenizer.decode(doubled[0].first), 60)}" if hasattr(tokenizer, "decode") else ""
        message = f"{len(doubled)} of {len(pairs)} pairs are a sentence and itself{example}."
        fix = "take a true pair's second sentence from after its first, and a false pair's from another document."
        yield Finding("pair-repeats-sentence", "warning", message, fix)
    if not has_head:
        return
    if len(pairs) >= 4 * _LEAST_OF_A_KIND and len({pair.label for pair in pairs}) == 1:
        message = f"all {len(pairs)} pairs that were drawn have the next-sentence label {pairs[0].label}."
        fix = "label true successors 0 and other sentences 1, and shuffle the two kinds together."
        yield Finding("next-sentence-constant", "warning", message, fix)
    yield from _inverted(pairs, model)


def _label_key(batch: Mapping[str, Any], has_head: bool) -> str | None:
    """Finds the labels under whatever name, since a wrong one is a fault of its own."""
    rows = len(batch["input_ids"])
    for key in [_KEY, *batch] if has_head else [_KEY]:
        value = batch.get(key)
        is_one_for_each_row = isinstance(value, torch.Tensor) and value.numel() == rows
        if is_one_for_each_row and set(batch[key].flatten().tolist()) <= {NEXT, NOT_NEXT}:
            return key
    return None


def _pairs(batch: Any, tokenizer: Any, has_head: bool) -> Iterator[_Pair]:
    ids = batch.get("input_ids") if isinstance(batch, Mapping) else None
    if not isinstance(ids, torch.Tensor) or ids.ndim != 2 or (key := _label_key(batch, has_head)) is None:
        return
    inputs = {name: batch[name] for name in _INPUTS if getattr(batch.get(name), "shape", None) == ids.shape}
    if getattr(masked := batch.get("labels"), "shape", None) == ids.shape:
        inputs["input_ids"] = torch.where(masked == IGNORE, ids, masked)
    pad, separator = (getattr(tokenizer, f"{role}_token_id", None) for role in ("pad", "sep"))
    real = inputs["attention_mask"].bool() if "attention_mask" in inputs else ids != (-1 if pad is None else pad)
    for row, label in enumerate(batch[key].flatten().tolist()):
        unpadded = {name: tensor[row][real[row]] for name, tensor in inputs.items()}
        tokens = unpadded["input_ids"].tolist()
        if separator in tokens[:-1]:
            border = tokens.index(separator)
        elif "token_type_ids" in unpadded and unpadded["token_type_ids"].any():
            border = int((unpadded["token_type_ids"] == 0).sum()) - 1
        else:
            continue
        first, second = tuple(tokens[1:border]), tuple(tokens[border + 1 : -1])
        if first and second:
            yield _Pair(first, second, int(label), unpadded)


def _inverted(pairs: list[_Pair], model: Any) -> Iterator[Finding]:
    distinct = list({pair[:3]: pair for pair in pairs if pair.first != pair.second}.values())
    score = _by_head(distinct, model)
    severity: Severity = "error" if score < -_SIGNIFICANT else "warning"
    if abs(score) > _SIGNIFICANT:
        evidence = (
            "the model's own head finds the pairs with the label 1 the likelier successors" if score < 0 else None
        )
    else:
        evidence = _by_repeats(pairs) or _by_neighbours(distinct) or _by_shared_words(distinct)
    if evidence:
        message = f'the next-sentence labels look inverted: {evidence}. transformers takes 0 for "is next".'
        yield Finding("next-sentence-inverted", severity, message, "label true successors 0, and other sentences 1.")


def _contrast(first: list[float], second: list[float]) -> float:
    """Returns by how many standard errors the mean of the first values lies above that of the second."""
    if min(len(first), len(second)) < _LEAST_OF_A_KIND or not (spread := float(np.std(first + second))):
        return 0.0
    return float(np.mean(first) - np.mean(second)) / (spread * math.sqrt(1 / len(first) + 1 / len(second)))


def _by_head(pairs: list[_Pair], model: Any) -> float:
    """Returns by how many standard errors the head sides with the labels."""
    device = next(model.parameters()).device
    margins: dict[int, list[float]] = {NEXT: [], NOT_NEXT: []}
    score = 0.0
    for pair in pairs[:_PAIRS_THROUGH_THE_MODEL]:
        with torch.no_grad():
            output = model.eval()(**{name: tensor[None].to(device) for name, tensor in pair.inputs.items()})
        logits = getattr(output, "seq_relationship_logits", getattr(output, "logits", None))
        if logits is None or logits.shape != (1, 2):
            break
        margins[pair.label].append(float(logits[0, NEXT] - logits[0, NOT_NEXT]))
        # An untrained head hardly tells one pair from another, and what it does tell may be their length.
        is_trained = np.std(margins[NEXT] + margins[NOT_NEXT]) > 1
        says_next = [[float(margin > 0) for margin in margins[label]] for label in (NEXT, NOT_NEXT)]
        score = _contrast(margins[NEXT], margins[NOT_NEXT])
        # A head that takes all pairs for successors, as it does those of one document, gives no verdict.
        score = score if is_trained and score * _contrast(*says_next) > 0 else 0.0
        if abs(score) > _SIGNIFICANT + 1:
            break
    return score


def _by_repeats(pairs: list[_Pair]) -> str | None:
    """A second sentence that is drawn at random is now and then the first itself."""
    doubled = [pair for pair in pairs if pair.first == pair.second]
    is_now_and_then = len(doubled) < 0.75 * sum(pair.label == NEXT for pair in pairs)
    if len({pair.first for pair in doubled}) >= 5 and is_now_and_then and all(pair.label == NEXT for pair in doubled):
        return f"all {len(doubled)} pairs of a sentence and itself have the label 0"
    return None


def _by_neighbours(pairs: list[_Pair]) -> str | None:
    """A sentence has one true successor and one true predecessor."""
    partners: dict[tuple[int, str, Sentence], set[Sentence]] = defaultdict(set)
    for pair in pairs:
        partners[pair.label, "after", pair.first].add(pair.second)
        partners[pair.label, "before", pair.second].add(pair.first)
    several = Counter(label for (label, _, _), sentences in partners.items() if len(sentences) > 1)
    labels = Counter(pair.label for pair in pairs)
    if several[NEXT] >= 2 * _LEAST_OF_A_KIND and not several[NOT_NEXT] and labels[NOT_NEXT] > labels[NEXT] / 2:
        return f"{several[NEXT]} sentences have several partners under the label 0, and none has under 1"
    return None


def _by_shared_words(pairs: list[_Pair]) -> str | None:
    """Sentences of one document share rare tokens, and those of two share no more than any two do."""
    frequency = Counter(token for sentence in {s for pair in pairs for s in pair[:2]} for token in set(sentence))

    def shared(first: Sentence, second: Sentence) -> float:
        weight = sum(1 / frequency[token] for token in set(first) & set(second))
        return math.sqrt(weight)

    by_label = {label: [shared(*pair[:2]) for pair in pairs if pair.label == label] for label in (NEXT, NOT_NEXT)}
    far_apart = zip(pairs, pairs[len(pairs) // 2 :] + pairs[: len(pairs) // 2], strict=True)
    by_chance = [shared(one.first, other.second) for one, other in far_apart if one.first != other.second]
    # False pairs that were chosen for their likeness share much too, but then the true pairs stand above chance.
    if _contrast(by_label[NOT_NEXT], by_label[NEXT]) > _SIGNIFICANT > _contrast(by_label[NEXT], by_chance):
        return "pairs with the label 1 share rare words, and those with 0 no more than any two sentences"
    return None
