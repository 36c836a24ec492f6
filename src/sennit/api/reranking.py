"""Retrieval in two stages: a dual encoder finds candidates, and a model that was trained on matching orders them.

The matching model runs once for each pair, so it sees only a few pictures for each text.
"""

import math
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
import torch

from sennit.data.fields.media import MediaField
from sennit.data.fields.text.field import TextField
from sennit.data.io.media import Media
from sennit.errors import ConfigError, SennitError
from sennit.experiment.assembly import Experiment
from sennit.metrics.base import Measurement, Rows
from sennit.metrics.retrieval import RecallAtK, distinct
from sennit.metrics.rows import EvaluationRow
from sennit.tasks.contrastive import Contrastive

if TYPE_CHECKING:
    from sennit.api.prediction import Predictor

_QUERIES_AT_ONCE, _LEAST_PROBABILITY = 1024, 1e-12


def matches(matcher: "Predictor", pairs: Sequence[tuple[object, object]]) -> list[float]:
    """Returns for each picture and text the probability that they belong together."""
    if not hasattr(matcher, "_task"):
        message = "the model that reranks has `sets`, and none of them is named."
        raise ConfigError("model-unfit", message, "from Python, give `search` the result of load(RUN, task=NAME).")
    if not getattr(matcher._task, "scores_matches", False):
        message = "reranking needs a model that was trained with `pretrain`, and with matching."
        raise ConfigError("model-unfit", message, "name such a run, or leave out --rerank.")
    picture_field, text_field = sorted(matcher.fields, key=lambda name: matcher.fields[name].modality == "text")
    results = matcher.predict([{picture_field: picture, text_field: text} for picture, text in pairs])
    if error := next((result["error"] for result in results if "error" in result), None):
        raise SennitError("rows-failed", f"the matching model cannot read a candidate: {error}", "mend that.")
    return [result["match"] for result in results]


def combined(logit: float, match: float) -> float:
    """Both models estimate the log odds of a pair. Their sum keeps what the first one found."""
    return logit + math.log(max(match, _LEAST_PROBABILITY) / max(1 - match, _LEAST_PROBABILITY))


def reranked_recalls(
    experiment: Experiment, split: str, rows: Rows, matcher: "Predictor", candidates: int
) -> dict[str, Measurement]:
    """Measures how each row's text finds its picture, once the first candidates have been put in order again."""
    if candidates < 1:
        raise ConfigError("config-value", f"candidates is {candidates}.", "give 1 or more.")
    task, samples = experiment.task, experiment.samples(split)
    sides = task.sides if isinstance(task, Contrastive) and samples.count else []
    if not (sides and isinstance(sides[0], MediaField) and isinstance(sides[1], TextField)):
        message = "--rerank is for a `contrastive` model of pictures and texts, on data with an index."
        raise ConfigError("model-unfit", message, "leave it out.")
    picked = samples.pick([row.id for row in rows])

    def content(side: int, row: int) -> Any:
        field, sample = samples.variants[picked[row].origin][sides[side].name], picked[row]
        if isinstance(field, TextField):
            return field.texts(sample)
        assert isinstance(field, MediaField)
        return Media.of(field.values(sample)[0], sample.folder)

    (pictures, picture_of), (texts, text_of) = (distinct([row.extra.keys[side] for row in rows]) for side in (0, 1))
    embeddings = torch.from_numpy(np.stack([row.output for row in rows]))
    tops = [
        (block @ embeddings[pictures, 0].T).topk(min(candidates, len(pictures)))
        for block in embeddings[texts, 1].split(_QUERIES_AT_ONCE)
    ]
    logits = torch.cat([top.values for top in tops]).numpy() * rows[0].extra.scale
    found = torch.cat([top.indices for top in tops]).numpy()
    # A picture's pairs follow each other, so that its encoder runs once for them.
    places = [np.unravel_index(at, found.shape) for at in np.argsort(found, axis=None, kind="stable")]
    pairs = [(content(0, pictures[found[place]]), content(1, texts[place[0]])) for place in places]
    for place, match in zip(places, matches(matcher, pairs), strict=True):
        logits[place] = combined(logits[place], match)
    ranks = _ranks(logits, found, set(zip(text_of.tolist(), picture_of.tolist(), strict=True)))
    queries = [
        EvaluationRow(rank=ranks[text] or max(row.rank or 0, candidates + 1))
        for row, text in zip(rows, text_of, strict=True)
    ]
    assert isinstance(task, Contrastive)
    names = {k: f"{task.words[1]}_to_{task.words[0]}_r{k}_reranked" for k in (1, 5, 10)}
    return {name: Measurement.of(name, RecallAtK(RecallAtK.Settings(k=k)), queries) for k, name in names.items()}


def _ranks(scores: np.ndarray, found: np.ndarray, true_pairs: set[tuple[int, int]]) -> list[int | None]:
    """Gives each text the place of its first right picture, if one is a candidate. A tie counts against it."""
    ranks: list[int | None] = []
    for text, (text_scores, pictures) in enumerate(zip(scores, found.tolist(), strict=True)):
        is_right = np.array([(text, picture) in true_pairs for picture in pictures])
        ranks.append(1 + int((text_scores[~is_right] >= text_scores[is_right].max()).sum()) if is_right.any() else None)
    return ranks
