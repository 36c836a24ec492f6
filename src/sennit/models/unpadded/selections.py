"""Notices a model that keeps only the best few tokens of a row, as sparse attention does.

Repeated tokens often score the same, and which of them `topk` keeps depends on how far the row is padded. That shows on
some rows and not on others, so no comparison of outputs can rule it out.
"""

from collections.abc import Callable, Sequence
from typing import Any, TypeVar

from torch.overrides import TorchFunctionMode

from sennit.models.unpadded.rows import Rows

Result = TypeVar("Result")
SELECTS_TOKENS = "it keeps only a row's best tokens, and padding can decide between equal ones"


class _Selections(TorchFunctionMode):
    def __init__(self) -> None:
        super().__init__()
        self.candidates: set[int] = set()
        """For each `topk` that left something out, how many values it chose from."""

    def __torch_function__(
        self, func: Callable[..., Any], types: object, args: tuple[Any, ...] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        if getattr(func, "__name__", None) == "topk":
            given = dict(zip(("input", "k", "dim"), args, strict=False)) | (kwargs or {})
            if given["k"] < (count := given["input"].shape[given.get("dim", -1)]):
                self.candidates.add(count)
        return func(*args, **kwargs or {})


def watched(run: Callable[[Rows], Result], rows: Sequence[Rows]) -> tuple[list[Result], bool]:
    """Runs each row, and tells whether the model selects among tokens. The first two rows differ only in length.

    A choice among experts has as many candidates in both rows, and a choice among tokens does not.
    """
    results, candidates = [], []
    for row in rows[:2]:
        with _Selections() as selections:
            results.append(run(row))
        candidates.append(selections.candidates)
    return [*results, *map(run, rows[2:])], candidates[0] != candidates[1]
