"""Each of several data sets is handled as a config of its own. This leads from the whole config to it, and back."""

import re
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace

from sennit.config.tree import Tree
from sennit.errors import Finding, SennitError, announce, listener

SHARED_DATA_KEYS = ("root", "workers", "layout", "max_bad_rows")
"""The keys of `data` that may stand at the top level, where they hold for each set that does not state them."""

_KEY_OF_A_SET = re.compile(
    r"""(?<![\w./"-])(?=task\.[a-z]|data\.(?:train|val|test|fields|root|group_by|stratify|balance|split_by)\b)"""
)


def set_trees(tree: Tree) -> dict[str, Tree]:
    """Returns the config that each set would have alone. A config without `sets` has none."""
    sets, shared = tree.get("sets"), tree.get("data")
    rest = {key: value for key, value in tree.items() if key not in ("sets", "mix", "task", "data")}
    shared = {key: shared[key] for key in SHARED_DATA_KEYS if key in shared} if isinstance(shared, Mapping) else {}
    trees = {}
    for name, node in sets.items() if isinstance(sets, Mapping) else ():
        if isinstance(node, Mapping) and isinstance(node.get("data"), Mapping):
            task = {key: value for key, value in node.items() if key == "task"}
            trees[name] = rest | task | {"data": shared | node["data"]}
    return trees


def without_set(key: str) -> str:
    """Returns a dotted key as a config with one task would have it."""
    return re.sub(r"^sets\.[^.]+\.(?=(task|data)\b)", "", key)


def of_set(finding: Finding, name: str) -> Finding:
    """Returns a finding about one set with the keys that the whole config has, and with the set's name."""
    if not name:
        return finding
    message, fix = (_KEY_OF_A_SET.sub(f"sets.{name}.", text) for text in (finding.message, finding.fix))
    is_named = f"sets.{name}." in message or f'set "{name}"' in message
    return replace(finding, message=message if is_named else f'in the set "{name}", {message}', fix=fix)


@contextmanager
def in_set(name: str) -> Iterator[None]:
    """What is raised or announced within this is about that set. The empty name is a config with one task."""
    outer = listener.get()

    def hear(finding: Finding) -> bool:
        token = listener.set(outer)
        try:
            announce(of_set(finding, name))
        finally:
            listener.reset(token)
        return False

    token = listener.set(hear if name else outer)
    try:
        yield
    except SennitError as error:
        error.findings = [of_set(finding, name) for finding in error.findings]
        raise
    finally:
        listener.reset(token)
