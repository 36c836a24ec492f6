import json
import re
from datetime import datetime
from functools import cache
from pathlib import Path

import numpy as np
from onnxruntime import InferenceSession
from PIL import Image, ImageOps
from tokenizers import Tokenizer

session = cache(InferenceSession)


@cache
def tokenizer(file: str) -> Tokenizer:
    loaded = Tokenizer.from_file(file)
    return loaded.compile() if hasattr(loaded, "compile") else loaded  # tokenizers 1.0 needs this step.


def picture(file: str, field: dict) -> np.ndarray:
    image = Image.open(file) if file or not field["allow_empty"] else Image.new("RGB", (64, 64), "grey")
    if image.mode.startswith(("I", "F")):
        raise ValueError(f"{file} has more than 8 bits a pixel. Scale it to 8 bits, or use sennit.load.")
    image.draft(None, None if image.mode == "CMYK" else field["draft"])  # A large JPEG is decoded smaller.
    upright = ImageOps.exif_transpose(image).convert("RGBA")
    return np.asarray(Image.alpha_composite(Image.new("RGBA", upright.size, "white"), upright).convert("RGB"))


def arrays(row: dict, name: str, field: dict, file: str) -> list:
    if field["type"] == "arrays":
        return [row[key] for key in field["inputs"]]
    if field["type"] == "image":
        paths = row[name] if isinstance(row.get(name), list) else [path.format(**row) for path in field["paths"]]
        pixels = [session(file).run(None, {"picture": picture(path, field)})[0] for path in paths]
        return [pixels] if len(pixels) > 1 else pixels
    given = [row[column][0] if isinstance(row[column], list) else row[column] for column in field["columns"]]
    cells = ["" if value is None or value != value else str(value).strip() for value in given]
    if field["type"] == "text":
        if not (all(cells) or field.get("allow_empty", True)):
            raise ValueError(f"a column of {field['columns']} is empty, and the model was trained without such rows.")
        (tokens,) = tokenizer(file).encode_batch([(cells[0], " ".join(cells[1:])) if cells[1:] else cells[0]])
        return [tokens.ids, tokens.attention_mask, tokens.type_ids]
    if field["type"] == "category":
        words = [re.sub(r"^0*(\d+)(\.0*)?$", r"\1", " ".join(cell.casefold().split())) for cell in cells]
        return [[numbers.get(word, 0) for word, numbers in zip(words, field["numbers"], strict=True)]]
    values = [np.nan if cell.casefold() in field["blanks"] else number(cell, field) for cell in cells]
    return session(file).run(None, {"values": np.array(values)})


def number(cell: str, field: dict) -> float:
    if field["type"] == "number":
        return float(cell)
    is_iso = not field["format"] or re.match(r"\d{4}-\d\d-\d\d", cell)
    moment = datetime.fromisoformat(cell) if is_iso else datetime.strptime(cell, field["format"])
    return (moment.replace(tzinfo=None) - datetime(1970, 1, 1)).total_seconds() / 86_400


def predict(folder: str, row: dict, graph: int = 0) -> dict:
    about = json.loads(Path(folder, "onnx.json").read_bytes())["graphs"][graph]
    feed: dict = {}
    for name, field in about["fields"].items():
        given = zip(field["inputs"].items(), arrays(row, name, field, f"{folder}/{field['file']}"), strict=False)
        feed |= {key: np.array([array], dtype) for (key, dtype), array in given}
    result, outputs = {}, session(f"{folder}/{about['file']}").run(None, feed)
    for (key, labels), (value,) in zip(about["results"].items(), outputs, strict=False):
        if labels and value.dtype.kind == "f":
            result[key] = dict(zip(labels, value.tolist(), strict=True))
        else:
            result[key] = (np.array(labels)[value] if labels else value).tolist()
    return result
