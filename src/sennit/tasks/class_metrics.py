"""Accuracy, F1 and AUROC over a whole split. A metric that the split cannot define is left out, not made up."""

import numpy as np

from sennit.batch import IGNORE


def single_label(probabilities: np.ndarray, labels: np.ndarray) -> dict[str, float]:
    """A label that the model lacks is a miss, and counts as one more class, which is never predicted."""
    classes = probabilities.shape[1]
    said, labels = probabilities.argmax(1), np.where(labels == IGNORE, classes, labels)
    hits, claimed, present = (np.bincount(each, minlength=classes + 1) for each in (said[said == labels], said, labels))
    f1 = _f1(hits, claimed, present)
    metrics = {"accuracy": float((said == labels).mean()), "macro_f1": float(np.nanmean(f1))}
    if classes == 2:
        metrics["f1"] = float(np.nan_to_num(f1[1]))
    return metrics | _mean_auroc(
        [(probabilities[:, n], labels == n) for n in ([1] if classes == 2 else range(classes))]
    )


def multi_label(
    probabilities: np.ndarray, labels: np.ndarray, unknown: np.ndarray, threshold: float
) -> dict[str, float]:
    """Accuracy is the share of rows with every label right, and F1 is over all decisions together."""
    said, true = probabilities >= threshold, labels > 0
    hits, claimed, present = (said & true).sum(0), said.sum(0), true.sum(0)
    f1 = _f1(hits, claimed, present)
    return {
        "accuracy": float(((said == true).all(1) & ~unknown).mean()),
        "f1": float(2 * hits.sum() / max(1, claimed.sum() + present.sum() + unknown.sum())),
        "macro_f1": 0.0 if np.isnan(f1).all() else float(np.nanmean(f1)),
    } | _mean_auroc(list(zip(probabilities.T, true.T, strict=True)))


def _f1(hits: np.ndarray, claimed: np.ndarray, present: np.ndarray) -> np.ndarray:
    """For each class. NaN for one that neither occurs nor is predicted."""
    with np.errstate(invalid="ignore"):
        return 2 * hits / (claimed + present)


def _mean_auroc(classes: list[tuple[np.ndarray, np.ndarray]]) -> dict[str, float]:
    areas = [auroc(scores, true) for scores, true in classes if 0 < true.sum() < len(true)]
    return {"auroc": float(np.mean(areas))} if areas else {}


def auroc(scores: np.ndarray, true: np.ndarray) -> float:
    """The chance that a positive outscores a negative, with a tie as a half."""
    negatives = np.sort(scores[~true])
    below, not_above = (np.searchsorted(negatives, scores[true], side=side) for side in ("left", "right"))
    return float((below + not_above).mean() / 2 / len(negatives))
