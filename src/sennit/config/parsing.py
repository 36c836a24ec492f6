"""Reads YAML into a tree whose keys and values stay text, and know their lines."""

import re
import unicodedata
from itertools import chain
from pathlib import Path
from typing import Any

import yaml

from sennit.config.tree import Origin, Tree, Written
from sennit.errors import ConfigError, Finding, Place, first_line, quote

_MAX_VALUES = 1_000_000
_LOOK_ALIKE = re.compile("[\u00a0\u2000-\u200b\u202f\u3000\uff0c\uff1a\u2018\u2019\u201c\u201d]")
"""The spaces, commas, colons and quotes that web pages and word processors put in place of YAML's."""


def _size(node: yaml.Node, known: dict[int, int]) -> int:
    """Counts the values that a node expands to. A long text counts as several."""
    if id(node) not in known:
        if isinstance(node, yaml.ScalarNode):
            known[id(node)] = 1 + len(node.value) // 100
        else:
            children = chain.from_iterable(node.value) if isinstance(node, yaml.MappingNode) else node.value
            known[id(node)] = 1 + sum(_size(child, known) for child in children)
    return known[id(node)]


class Parser:
    """Turns YAML text into a tree of Written scalars."""

    def __init__(self, file: str, folder: Path, lines: bool = True) -> None:
        self.file, self.folder, self.lines = file, folder, lines
        self.problems: list[Finding] = []

    def parse(self, text: str | bytes) -> Any:
        try:
            node = yaml.compose(text, Loader=yaml.SafeLoader)
            if node and _size(node, {}) > _MAX_VALUES:
                message = f"holds more than the limit of {_MAX_VALUES:,} values, once its aliases are written out."
                raise ConfigError("config-syntax", message, "use fewer aliases.", self._place(0))
            tree = node and self._convert(node)
        except yaml.reader.ReaderError as error:
            message = f"cannot be read as text at position {error.position}: {error.reason}."
            raise ConfigError("config-syntax", message, "save it as UTF-8.", Place(self.file)) from error
        except (yaml.YAMLError, RecursionError) as error:
            mark = getattr(error, "problem_mark", None)
            message = f"is not valid YAML: {getattr(error, 'problem', None) or first_line(error)}."
            line, fix = _line_and_fix(text, mark.line if mark else 0)
            raise ConfigError("config-syntax", message, fix, self._place(line)) from error
        if self.problems:
            raise ConfigError.of(self.problems)
        return tree

    def _place(self, line: int) -> Place:
        return Place(self.file, line + 1 if self.lines else None)

    def _convert(self, node: yaml.Node) -> Any:
        if isinstance(node, yaml.SequenceNode):
            return [self._convert(item) for item in node.value]
        if isinstance(node, yaml.MappingNode):
            return self._mapping(node)
        if node.tag.endswith(":null"):
            return None
        origin = Origin(self._place(node.start_mark.line), self.folder)
        return Written.at(node.value, origin, quoted=bool(getattr(node, "style", None)))

    def _mapping(self, node: yaml.MappingNode) -> Tree:
        inherited: Tree = {}
        stated: Tree = {}
        for key_node, value_node in node.value:
            place, value = self._place(key_node.start_mark.line), self._convert(value_node)
            if key_node.tag.endswith(":merge"):
                for base in value if isinstance(value, list) else [value]:
                    inherited = {**base, **inherited} if isinstance(base, dict) else inherited
            elif not isinstance(key_node.value, str):
                fix = "put quotes around a value that starts with `{` or `[`."
                self.problems.append(Finding("config-syntax", "error", "a key must be a name.", fix, *place))
            elif key_node.value in stated:
                message = f"{quote(key_node.value)} is set twice."
                self.problems.append(Finding("config-duplicate", "error", message, "keep one of the two.", *place))
            else:
                stated[Written.at(key_node.value, Origin(place, self.folder))] = value
        return inherited | stated


def _line_and_fix(text: str | bytes, line: int) -> tuple[int, str]:
    """Returns where a syntax error is, counted from 0, and its fix. YAML may notice it a line late."""
    lines = (text.decode(errors="replace") if isinstance(text, bytes) else text).splitlines()
    for number in (line, line - 1):
        written = lines[number] if 0 <= number < len(lines) else ""
        if written.startswith("```"):
            return number, "remove the lines of ``` that came with it from a web page or a chat."
        if found := _LOOK_ALIKE.search(written.partition("#")[0]):
            name = unicodedata.name(found[0]).lower()
            return number, f"replace the {name} in column {found.start() + 1} with the plain character."
    return line, "indent with spaces, and put quotes around a value that holds `{`, `: `, `*` or `#`."
