"""Captions as COCO keeps them, and as Karpathy's splits of COCO and Flickr do."""

from collections import defaultdict
from collections.abc import Iterator

from sennit.data.columns import as_text
from sennit.data.sources.datasets.base import Layout, lacking, orphan, repeated_key
from sennit.data.sources.formats.json_files import walk
from sennit.data.sources.table import Guess, Row
from sennit.errors import Finding, plural, quote
from sennit.files import display


class CocoSource(Layout):
    """Gives a row for each caption."""

    def parse(self, file: str) -> Iterator[Row | Finding | Guess]:
        findings: list[Finding | Guess] = []
        names: dict[str, str] = {}
        for item in self.items(file, "images", findings):
            if not lacking(item, "id", "file_name"):
                image_id, name = as_text(item.value["id"]), item.value["file_name"]
                if names.get(image_id, name) != name:
                    yield repeated_key(item, "id", f"its captions go to {quote(name)} alone", file)
                names[image_id] = name
        uncaptioned = dict(names)
        for item in self.items(file, "annotations", findings):
            if bad := lacking(item, "image_id", "caption"):
                yield bad
            elif (name := names.get(as_text(item.value["image_id"]))) is None:
                yield orphan(f'"images" has no id {quote(item.value["image_id"])}', item.line)
            else:
                uncaptioned.pop(as_text(item.value["image_id"]), None)
                yield Row({"image": name, "text": item.value["caption"], **item.value}, item.line)
        if uncaptioned:
            first = quote(next(iter(uncaptioned.values())))
            message = f"lists {plural(len(uncaptioned), 'image')} with no caption and so no row, such as {first}."
            yield Finding("images-uncaptioned", "info", message, "", display(file))
        yield from findings


class CocoImagesSource(Layout):
    """Gives a row for each image of a COCO file, whose `text` lists its captions. A test file has none."""

    def parse(self, file: str) -> Iterator[Row | Finding | Guess]:
        findings: list[Finding | Guess] = []
        captions: dict[str, list[object]] = defaultdict(list)
        lines = {}
        for item in walk(file, self.settings.encoding, []):
            if item.key == "annotations" and item.listed:
                if bad := lacking(item, "image_id", "caption"):
                    yield bad
                else:
                    captions[as_text(item.value["image_id"])].append(item.value["caption"])
                    lines[as_text(item.value["image_id"])] = item.line
        seen = set()
        for item in self.items(file, "images", findings):
            if bad := lacking(item, "id", "file_name"):
                yield bad
            elif (image_id := as_text(item.value["id"])) in seen:
                yield repeated_key(item, "id", "only the first is read", file)
            else:
                seen.add(image_id)
                texts = captions.pop(image_id, [])
                yield Row({"image": item.value["file_name"], "text": texts, "image_id": item.value["id"]}, item.line)
        for image_id in captions:
            yield orphan(f'"images" has no id {image_id}', lines[image_id])
        yield from findings


class KarpathySource(Layout):
    """Gives a row for each caption, with its `split` for `where`."""

    usual_folders = (*Layout.usual_folders, "..", "flickr30k-images", "Flicker8k_Dataset")

    def parse(self, file: str) -> Iterator[Row | Finding | Guess]:
        findings: list[Finding | Guess] = []
        for item in self.items(file, "images", findings):
            if bad := lacking(item, "filename", "sentences"):
                yield bad
                continue
            image = "/".join(filter(None, [item.value.get("filepath"), item.value["filename"]]))
            about = {key: value for key, value in item.value.items() if key not in ("sentences", "sentids")}
            for sentence in item.value["sentences"] or [{}]:
                text = sentence.get("raw") if isinstance(sentence, dict) else sentence
                yield Row({"image": image, "text": text, **about}, item.line)
        yield from findings
