"""Region features for a folder of images, in one HDF5 file.

HDF5 does not survive a kill in the middle of a write. So finished images go into small whole files beside the output,
from which a new start goes on, and the output is put together from them at the end.
"""

import re
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

import h5py
import numpy as np

from sennit.data.fields.image.decode import decode
from sennit.data.fields.regions.region_files import FORMAT, dataset_name
from sennit.data.io.media import Media
from sennit.data.sources.opening import read
from sennit.errors import BadSample, Place, SennitError, announce, log, plural
from sennit.files import atomically, display, remove, scratch_target
from sennit.models.pretrained.detector import DEFAULT, Detector
from sennit.progress import Progress
from sennit.training.devices import Compute

_IMAGES_IN_A_PART = 16
_PART = re.compile(r"[0-9]{6}\.h5")


def extract(
    images: Any, output: str | Path, *, detector: str = DEFAULT, regions: int = 36, device: str = "auto"
) -> int:
    """Writes features for the images that `output` lacks, and returns how many could not be read."""
    output, source = Path(output), read(images)
    parts, about = (
        output.with_name(f"{output.name}.parts"),
        {"sennit_format": FORMAT, "detector": detector, "regions": regions},
    )
    done = {name for file in _files(output, parts) for name in _names(file, about)}
    wanted: dict[str, tuple[str, int]] = {}
    for row, record in source.readable():
        if isinstance(name := record.get("image"), str):
            key = re.sub(r"\.\w+$", "", name.replace("\\", "/"))
            if wanted.setdefault(key, (name, row))[0] != name:
                message = f'"{name}" and "{wanted[key][0]}" would both be stored as "{key}".'
                raise SennitError("sample-repeated", message, "rename one of them.", source.place(row))
    if not wanted:
        raise SennitError("source-empty", "holds no images.", "give a folder of images.", Place(source.name))
    todo = [key for key in wanted if dataset_name(key, "features") not in done]
    model, failed = todo and Detector(detector, regions, Compute.choose(device).device), 0
    with Progress("Extracting", len(wanted), len(wanted) - len(todo)) as progress:
        for start in range(0, len(todo), _IMAGES_IN_A_PART):
            part = parts / f"{max((int(path.stem) for path in _parts(parts)), default=-1) + 1:06d}.h5"
            with atomically(part) as scratch, h5py.File(scratch, "w") as file:
                file.attrs.update(about)
                for key in todo[start : start + _IMAGES_IN_A_PART]:
                    name, row = wanted[key]
                    try:
                        features, boxes, size, classes = model(decode(Media.of(name, source.folder(row)), ""))  # type: ignore[operator]
                    except BadSample as bad:
                        announce(bad.at(source.place(row)))
                        failed += 1
                    else:
                        file[dataset_name(key, "features")] = features
                        file[dataset_name(key, "classes")] = classes
                        file.create_dataset(dataset_name(key, "boxes"), data=boxes).attrs["image_size"] = np.array(size)
                    progress.advance()
    if _parts(parts):
        _merge(output, parts, about)
    log.info("%s holds the regions of %s.", display(output), plural(len(wanted) - failed, "image"))
    return failed


def _files(output: Path, parts: Path) -> list[Path]:
    return [output] * output.exists() + _parts(parts)


def _parts(folder: Path) -> list[Path]:
    """Each is checked to be sennit's when its names are read. Other files in the folder are left alone."""
    return sorted(path for path in folder.glob("*.h5") if _PART.fullmatch(path.name))


def _names(path: Path, about: dict[str, Any]) -> Iterator[str]:
    fix = "choose another output, or remove it."
    if not path.is_file() or not h5py.is_hdf5(path):
        raise SennitError("output-occupied", "exists, and is no feature file.", fix, Place(display(path)))
    with h5py.File(path, "r", locking=False) as file:
        if dict(file.attrs) != about:
            raise SennitError(
                "output-occupied", "holds features that were made another way.", fix, Place(display(path))
            )
        yield from file


def _merge(output: Path, parts: Path, about: dict[str, Any]) -> None:
    with atomically(output) as scratch, h5py.File(scratch, "w") as whole:
        whole.attrs.update(about)
        for path in _files(output, parts):
            with h5py.File(path, "r", locking=False) as file:
                for name in (name for name in file if name not in whole):
                    file.copy(name, whole)
    for path in parts.iterdir():
        if _PART.fullmatch(scratch_target(path) or path.name):
            remove(path)
    with suppress(OSError):
        parts.rmdir()
