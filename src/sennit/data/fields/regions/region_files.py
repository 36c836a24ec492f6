"""The files that region features come in. Each is opened for random access, and none is read whole."""

import base64
import binascii
import os
import re
import threading
from collections.abc import Iterable, Iterator
from contextlib import suppress
from functools import cached_property
from itertools import islice
from pathlib import Path, PurePosixPath
from typing import Any, NamedTuple

import numpy as np

from sennit.config.settings import is_url
from sennit.data import cache
from sennit.data.columns import as_text
from sennit.data.io import confinement, storage
from sennit.data.io.media import Media
from sennit.data.io.pickles import load_npy, load_pickle
from sennit.data.io.text import MAX_LINE, too_long
from sennit.errors import BadSample, Place, SennitError, first_line, quote, require
from sennit.files import display, require_format
from sennit.hashing import code_digest, digest, number

FORMAT = 1
"""Of the HDF5 files that `sennit extract` writes."""
_LXMERT_COLUMNS = 10
_lmdb_lock = threading.Lock()
_lmdb_open: dict[tuple[int, str, str], Any] = {}  # The library refuses to open a file twice in one process.


class Regions(NamedTuple):
    features: np.ndarray
    boxes: np.ndarray | None = None
    """x1, y1, x2, y2 in pixels."""
    size: tuple[float, float] | None = None
    """The image's width and height."""
    classes: np.ndarray | None = None
    """[regions, classes]: the detector's probabilities."""
    num_boxes: int | None = None
    """How many of the rows are regions, where the file says so."""


def spellings(key: Any) -> list[str]:
    """Returns what a feature file may call an image: its path or name, with or without extension, or its number."""
    path = as_text(key).replace("\\", "/")
    parts = re.sub(r"\.[A-Za-z]\w{1,3}$", "", path).split("/")
    tails = ["/".join(parts[start:]) for start in range(len(parts))]
    is_numbered = re.fullmatch(r"(?:COCO_\w+_)?(\d+)", parts[-1])
    numbers = [str(int(is_numbered[1])), is_numbered[1].zfill(12)] if is_numbered else []
    return list(dict.fromkeys([path, *tails, PurePosixPath(path).name, *numbers]))


def dataset_name(key: str, part: str) -> str:
    return f"{key.replace('%', '%25').replace('/', '%2F')}_{part}"


def from_npy(media: Media) -> Regions:
    """Reads MMF's layout: `<stem>.npy`, and perhaps `<stem>_info.npy` beside it."""
    loaded = load_npy(media.read())
    info = loaded if isinstance(loaded, dict) else {"features": loaded}
    if media.data is None and media.size is None:
        try:
            more = Media(re.sub(r"\.npy$", "", media.location) + "_info.npy").read()
        except BadSample:
            more = None
        info = {**load_npy(more), **info} if more else info
    return _from_info(info)


def _from_info(info: Any) -> Regions:
    if not isinstance(info, dict) or "features" not in info:
        raise BadSample("media-damaged", 'the feature record has no "features".', "extract it again.")
    count = None if info.get("num_boxes") is None else int(info["num_boxes"])
    features, boxes = np.asarray(info["features"]), info.get("bbox", info.get("boxes"))
    size = (float(info["image_width"]), float(info["image_height"])) if info.get("image_width") else None
    boxes, classes = (None if array is None else np.asarray(array) for array in (boxes, info.get("cls_prob")))
    return Regions(features, boxes, size, classes, count)


class RegionFile:
    """Features by key. Handles are opened on first use in each process."""

    detector: dict[str, Any] | None = None
    """The settings that `sennit extract` made it with."""

    def __init__(self, path: str) -> None:
        self.path = path
        self._handles: dict[int, Any] = {}

    def __getstate__(self) -> dict[str, Any]:
        return self.__dict__ | {"_handles": {}}

    @property
    def handle(self) -> Any:
        if os.getpid() not in self._handles:
            self._handles[os.getpid()] = self.open()
        return self._handles[os.getpid()]

    def open(self) -> Any:
        raise NotImplementedError

    def get(self, key: str) -> Regions | None:
        raise NotImplementedError

    def first(self, count: int) -> list[Regions]:
        """Returns the regions of some images, where the layout lists its keys."""
        found = []
        for key in islice(self.listed(), count):
            with suppress(BadSample):
                found.append(self.find(key))
        return found

    def listed(self) -> Iterable[str]:
        return ()

    def find(self, key: Any) -> Regions:
        for spelling in spellings(key):
            if (regions := self.get(spelling)) is not None:
                return regions
        message = f"{display(self.path)} has no features for {quote(key)}."
        raise BadSample("media-missing", message, "extract them, or point the field's `column` at the image's id.")

    def damaged(self, error: Exception) -> SennitError:
        message = f"is not a whole feature file: {first_line(error)}."
        return SennitError("file-damaged", message, "copy or extract it again.", Place(display(self.path)))


def open_regions(path: str, ids: str | None) -> RegionFile:
    if storage.is_folder(path):
        return _Lmdb(path) if (Path(path) / "data.mdb").exists() else _NpyFolder(path)
    try:
        with storage.opened(path, unzip=False) as file:
            head = file.read(32)
    except FileNotFoundError:
        raise storage.missing(path) from None
    if head.startswith(b"\x89HDF"):
        return _Hdf5(path, ids)
    if head[16:20] == b"\xde\xc0\xef\xbe":
        return _Lmdb(path)
    if re.match(rb"[ -~]+(\t|$)", head):
        return _Tsv(path)
    fix = "give an HDF5, LMDB or TSV file, or a folder of .npy files."
    raise SennitError("format-unknown", "holds no region features of a known layout.", fix, Place(display(path)))


class _NpyFolder(RegionFile):
    def listed(self) -> Iterable[str]:
        return sorted(file.stem for file in Path(self.path).glob("*.npy") if not file.stem.endswith("_info"))

    def get(self, key: str) -> Regions | None:
        try:
            with confinement.within(self.path):
                return from_npy(Media.of(f"{key}.npy", self.path))
        except BadSample as bad:
            if bad.findings[0].code in ("media-missing", "file-refused"):
                return None
            raise


class _Lmdb(RegionFile):
    def open(self) -> Any:
        lmdb, is_folder = require("lmdb", "lmdb"), Path(self.path).is_dir()
        name = (os.getpid(), self.path, storage.stamp(f"{self.path}/data.mdb" if is_folder else self.path))
        with _lmdb_lock:
            if name not in _lmdb_open:
                for stale in [other for other in _lmdb_open if other[1] == self.path]:
                    _lmdb_open.pop(stale).close()
                try:
                    _lmdb_open[name] = lmdb.open(
                        self.path, subdir=is_folder, readonly=True, lock=False, readahead=False
                    )
                except lmdb.Error as error:
                    raise self.damaged(error) from error
            return _lmdb_open[name]

    def listed(self) -> Iterable[str]:
        with self.handle.begin() as reading:
            listed = reading.get(b"keys")
        return [key if isinstance(key, str) else key.decode() for key in (load_pickle(listed) if listed else [])]

    @cached_property
    def _aliases(self) -> dict[str, bytes]:
        return {spelling: key.encode() for key in self.listed() for spelling in spellings(key)[1:]}

    def get(self, key: str) -> Regions | None:
        with self.handle.begin() as reading:
            value = key and reading.get(key.encode())
        if not value and key in self._aliases:
            with self.handle.begin() as reading:
                value = reading.get(self._aliases[key])
        return _from_info(load_pickle(value)) if value else None


class _Hdf5(RegionFile):
    def __init__(self, path: str, ids: str | None) -> None:
        super().__init__(path)
        attributes = dict(self.handle.attrs)
        require_format(int(attributes.get("sennit_format", 0)), FORMAT, path)
        if "detector" in attributes:
            self.detector = {"name": str(attributes["detector"]), "regions": int(attributes["regions"])}
        self._rows = self._read_ids(ids) if "image_features" in self.handle else None

    def open(self) -> Any:
        import h5py

        try:
            if is_url(self.path):
                return h5py.File(storage.open_seekable(self.path), "r")
            return h5py.File(self.path, "r", locking=False)
        except OSError as error:
            raise self.damaged(error) from error

    def _read_ids(self, ids: str | None) -> dict[str, int]:
        ids = ids or re.sub(r"\.\w+$", "", self.path) + "_imgid2idx.pkl"
        try:
            return {as_text(key): int(row) for key, row in load_pickle(storage.read_bytes(ids)).items()}
        except FileNotFoundError:
            message = f"needs the pickle that maps image ids to its rows, and {display(ids)} does not exist."
            raise SennitError("source-missing", message, "set the field's `ids`.", Place(display(self.path))) from None
        except BadSample as bad:
            raise SennitError.of([bad.at(Place(display(ids)))]) from bad

    def get(self, key: str) -> Regions | None:
        file = self.handle
        if self._rows is None:
            if (features := file.get(dataset_name(key, "features"))) is None:
                return None
            boxes = file.get(dataset_name(key, "boxes"))
            size = None if boxes is None else boxes.attrs.get("image_size")
            classes = file.get(dataset_name(key, "classes"))
            boxes, classes = (None if dataset is None else dataset[()] for dataset in (boxes, classes))
            return Regions(features[()], boxes, None if size is None else tuple(size), classes)
        if key not in self._rows:
            return None
        rows = slice(*file["pos_boxes"][self._rows[key]]) if "pos_boxes" in file else self._rows[key]
        if "spatial_features" in file:  # Boxes as shares of the image, whose size the file does not hold.
            return Regions(file["image_features"][rows], file["spatial_features"][rows][:, :4], (1, 1))
        return Regions(file["image_features"][rows], file["image_bb"][rows] if "image_bb" in file else None)


class _Tsv(RegionFile):
    def open(self) -> np.ndarray:
        def index() -> np.ndarray:
            rows = np.fromiter(self._lines(), np.dtype((np.uint64, 3)))
            return np.ascontiguousarray(rows[np.argsort(rows[:, 0], kind="stable")].T)

        return cache.array(digest(self.path, storage.stamp(self.path), code_digest(_Tsv)), index)

    def _lines(self) -> Iterator[tuple[int, int, int]]:
        with storage.opened(self.path, unzip=False) as file:
            offset = 0
            for count, line in enumerate(iter(lambda: file.readline(MAX_LINE + 1), b""), 1):
                if len(line) > MAX_LINE:
                    raise too_long(Place(display(self.path), count))
                for spelling in spellings(line[:500].partition(b"\t")[0].decode(errors="replace")):
                    yield number(spelling), offset, len(line)
                offset += len(line)

    def get(self, key: str) -> Regions | None:
        keys, offsets, sizes = self.handle
        at = int(np.searchsorted(keys, np.uint64(number(key))))
        if at == len(keys) or keys[at] != number(key):
            return None
        cells = storage.read_bytes(self.path, int(offsets[at]), int(sizes[at])).rstrip().split(b"\t")
        with suppress(ValueError, IndexError, binascii.Error):
            size = (float(cells[1]), float(cells[2]))[:: -1 if len(cells) == _LXMERT_COLUMNS else 1]
            # Some were written by Python 3 as the repr of bytes.
            decoded = (base64.b64decode(re.sub(rb"^b'|'$", b"", cell)) for cell in cells[-2:])
            boxes, features = (np.frombuffer(data, np.float32).reshape(int(cells[-3]), -1) for data in decoded)
            return Regions(features, boxes, (size[0], size[1]))
        message = f"the line of {quote(key)} in {display(self.path)} is damaged."
        raise BadSample("media-damaged", message, "copy or extract the file again.")
