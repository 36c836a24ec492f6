"""The values that a sweep's arguments ask for: `key=a,b,c` lists them, and `key=low..high` is a range to search."""

import math
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import product
from typing import Any

from sennit.errors import ConfigError, quote

Combination = dict[str, str]
"""A value for each key that varies, as an override would write it."""

MOST_RUNS = 10_000
_NUMBER = r"[-+]?(?:\d+(?:\.\d+)?|\.\d+)(?:[eE][-+]?\d+)?"
_RANGE = re.compile(rf"\s*({_NUMBER})\s*\.\.\s*({_NUMBER})\s*")
_PIECE = re.compile(r"""(?:(?<=^)|(?<=[,\[{:\s]))(?:"[^"]*"|'[^']*')|.""", re.DOTALL)
_USUAL_RANGES = {"optimizer.lr": "1e-5..3e-3", "optimizer.weight_decay": "1e-3..1.0", "model.dropout": "0.0..0.5"}


@dataclass(frozen=True)
class Space:
    fixed: list[str]
    """The overrides that every run has."""
    choices: Mapping[str, list[str]]
    ranges: Mapping[str, tuple[str, str]]
    seeds: list[str]
    arguments: Sequence[str]
    """As they were given."""

    @classmethod
    def of(cls, arguments: Sequence[str], is_search: bool) -> "Space":
        fixed, choices, ranges = [], {}, {}
        for argument in arguments:
            key, _, text = argument.removeprefix("+").partition("=")
            if key in choices or key in ranges:
                raise ConfigError("config-override", f"{key} is given twice.", "list its values in one argument.")
            if bounds := _RANGE.fullmatch(text):
                if float(bounds[1]) >= float(bounds[2]):
                    raise ConfigError("config-override", f"{quote(argument)} does not rise.", "write low..high.")
                if is_search and key != "seed":
                    ranges[key] = (bounds[1], bounds[2])
                else:
                    choices[key] = _whole_numbers(argument, bounds[1], bounds[2])
            elif len(values := _listed(text)) > 1 and key != "output":
                if not all(values):
                    raise ConfigError("config-override", f"{quote(argument)} has an empty value.", "remove the comma.")
                choices[key] = list(dict.fromkeys(values))
            else:
                fixed.append(argument)
        seeds = choices.pop("seed", [])
        if is_search and not choices and not ranges:
            stated = {argument.partition("=")[0] for argument in fixed}
            usual = [f"{key}={text}" for key, text in _USUAL_RANGES.items() if key not in stated]
            ranges = dict(cls.of(usual, True).ranges) if usual else {}
        return cls(fixed, choices, ranges, seeds, arguments)

    def overrides(self, combination: Combination) -> list[str]:
        """Returns a run's overrides in the order that they were given, since a new `type` drops those before it."""
        left, overrides = dict(combination), []
        for argument in self.arguments:
            key = argument.removeprefix("+").partition("=")[0]
            if argument in self.fixed:
                overrides.append(argument)
            elif key in left:
                overrides.append(f"{key}={left.pop(key)}")
        return overrides + [f"{key}={value}" for key, value in left.items()]

    @property
    def grid_size(self) -> int:
        return math.prod(map(len, self.choices.values()))

    def grid(self) -> Iterator[Combination]:
        return (dict(zip(self.choices, values, strict=True)) for values in product(*self.choices.values()))

    def suggested(self, trial: Any) -> Combination:
        """Has an Optuna trial choose. A range whose ends are ten times apart or more is searched on a log scale."""
        chosen = {key: trial.suggest_categorical(key, values) for key, values in self.choices.items()}
        for key, (low, high) in self.ranges.items():
            is_wide = 0 < 10 * float(low) <= float(high)
            if _are_whole(low, high):
                chosen[key] = str(trial.suggest_int(key, int(low), int(high), log=is_wide))
            else:
                chosen[key] = f"{trial.suggest_float(key, float(low), float(high), log=is_wide):.3g}"
        return chosen


def _are_whole(*texts: str) -> bool:
    return all(re.fullmatch(r"[-+]?\d+", text) for text in texts)


def _whole_numbers(argument: str, low: str, high: str) -> list[str]:
    if not _are_whole(low, high) or int(high) - int(low) >= MOST_RUNS:
        fix = "list the values as a,b,c, or search the range with --trials N."
        raise ConfigError("config-override", f"{quote(argument)} is a range with too many values for a grid.", fix)
    return list(map(str, range(int(low), int(high) + 1)))


def _listed(text: str) -> list[str]:
    """Parts a text at the commas that are outside brackets and quotes."""
    values, depth = [""], 0
    for piece in _PIECE.findall(text):
        depth += (piece in ("[", "{")) - (piece in ("]", "}"))
        if piece == "," and not depth:
            values.append("")
        else:
            values[-1] += piece
    return [value.strip() for value in values]
