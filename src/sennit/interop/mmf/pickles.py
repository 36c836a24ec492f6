"""Opens a file that `torch.save` wrote, and runs nothing that it asks for.

torch's own safe reader opens most. The others hold objects, such as a scheduler with the whole config in it. Each of
those is read into an inert stand-in, which only keeps the values that it is given.
"""

import pickle
import re
from collections import OrderedDict
from pathlib import Path
from types import SimpleNamespace
from typing import IO, Any

import torch

from sennit.errors import Place, SennitError, first_line, listing, warn
from sennit.files import display

_EXPECTED = re.compile(
    r"(omegaconf|mmf|pythia|pytorch_lightning|torch|numpy|typing|collections|argparse|pathlib|_codecs)\."
    r"|(builtins|__builtin__)\.(dict|list|tuple|set|int|long|float|bool|str|unicode|object)$"
)
_MOST_VALUES = 1_000_000


class _Inert(dict[Any, Any]):
    """Stands for any class or function, and for what calling it would give."""

    def __init__(self, *arguments: object, **options: object) -> None:
        super().__init__()
        self.state: object = None

    def __setstate__(self, state: object) -> None:
        self.state = state

    def extend(self, items: object) -> None:
        pass

    append = extend


def _tensor(storage: Any, offset: int, size: tuple[int, ...], stride: tuple[int, ...], *rest: object) -> torch.Tensor:
    return torch.empty(0, dtype=storage.dtype).set_(storage).as_strided(size, stride, offset)


def load(path: Path) -> Any:
    try:
        try:
            return torch.load(path, map_location="cpu", weights_only=True)
        except pickle.UnpicklingError:  # A TorchScript archive, which holds code, has been refused with another error.
            return _load_with_stand_ins(path)
    except Exception as error:  # A damaged pickle can fail in any way.
        message = f"cannot be read as a checkpoint: {first_line(error)[:200]}."
        raise SennitError("file-damaged", message, "copy or download it again.", Place(display(path))) from error


def _load_with_stand_ins(path: Path) -> Any:
    asked: set[str] = set()

    class Reader(pickle.Unpickler):
        def find_class(self, module: str, name: str) -> Any:
            """Each answer is immutable or new, so that the file cannot change what the rest of the process uses."""
            match f"{module}.{name}":
                case "collections.OrderedDict":
                    return OrderedDict
                case "torch._utils._rebuild_tensor_v2":
                    return lambda *arguments: _tensor(*arguments)
                case "torch._utils._rebuild_parameter":
                    return lambda tensor, *rest: tensor
                case other:
                    asked.add(other)
                    return type("Inert", (_Inert,), {})

    def read_one(file: IO[bytes], **options: Any) -> Any:
        return Reader(file, **options).load()

    reader = SimpleNamespace(__name__="sennit", Unpickler=Reader, load=read_one)
    loaded = torch.load(path, map_location="cpu", pickle_module=reader, weights_only=False)
    if strange := sorted(name for name in asked if not _EXPECTED.match(name)):
        message = f"asks to run {listing(strange, 5)}, which no checkpoint of MMF's own needs. Nothing was run."
        warn("pickle-refused", message, "take care with where this file came from.", Place(display(path)))
    return loaded


def plain(config: object, path: Path) -> Any:
    """Turns a stored config into dicts, lists and values, also where it was an object of OmegaConf or of Pythia."""
    budget = iter(range(_MOST_VALUES))

    def convert(node: object) -> Any:
        if next(budget, None) is None:
            raise RecursionError
        state = getattr(node, "state", None) if isinstance(node, _Inert) else None
        for key in ("_content", "content", "_val", "val"):
            if isinstance(state, dict) and key in state and not node:
                return convert(state[key])
        if isinstance(node, dict):
            return {str(key): convert(value) for key, value in node.items()}
        if isinstance(node, list | tuple):
            return list(map(convert, node))
        return node if isinstance(node, str | int | float) else None

    try:
        return convert(config)
    except RecursionError:
        message = f"holds a config that contains itself, or more than {_MOST_VALUES:,} values."
        raise SennitError("file-damaged", message, "give its config with --config.", Place(display(path))) from None
