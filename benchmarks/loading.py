"""Files to normalised batches of 64 at 224 px, beside the loaders that people would otherwise use."""

import contextlib
import functools
import io
import json
import statistics
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import av
import numpy as np
import simplejpeg
import torch
import torchvision.io
from PIL import Image
from torch.utils.data import DataLoader
from torchvision.transforms import v2
from transformers import AutoTokenizer

from benchmarks.common import DEVICE, MINILM, WORKERS, data, in_a_new_process, medians, rate, report
from sennit.data import ImageField, Loader, TextField, VideoField, read
from sennit.data.fields.image.pixels import PixelSettings, fit

BATCH = 64
MEAN, STD = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)
RESIZE = v2.Compose([v2.Resize(224, v2.InterpolationMode.BICUBIC), v2.CenterCrop(224)])
RANDOM_CROP = v2.RandomResizedCrop(224, (0.5, 1), interpolation=v2.InterpolationMode.BICUBIC)
SCALE, SHIFT = 1 / (255 * torch.tensor(STD).view(3, 1, 1)), -(torch.tensor(MEAN) / torch.tensor(STD)).view(3, 1, 1)


def normalised(pixels):
    return pixels.float().mul_(SCALE.to(pixels.device)).add_(SHIFT.to(pixels.device))


def by_pillow(file, draft=False):
    image = Image.open(io.BytesIO(file) if isinstance(file, bytes) else file)
    if draft:
        image.draft("RGB", (336, 336))
    return v2.functional.pil_to_tensor(RESIZE(image.convert("RGB")))


def by_torchvision(file):
    encoded = torch.frombuffer(bytearray(file), dtype=torch.uint8) if isinstance(file, bytes) else file
    return RESIZE(torchvision.io.decode_image(encoded, mode="RGB"))


def collate(rows, decode, tokenizer):
    texts = tokenizer([row["text"] for row in rows], padding=True, truncation=True, return_tensors="pt")
    return {"pixel_values": torch.utils.data.default_collate([decode(row["image"]) for row in rows]), **texts}


def peer(rows, decode, batch=BATCH, workers=WORKERS, **options):
    """Workers send bytes, and each batch is normalised once, on the device."""
    loader = DataLoader(
        rows,
        batch_size=batch,
        num_workers=workers,
        collate_fn=functools.partial(collate, decode=decode, tokenizer=AutoTokenizer.from_pretrained(MINILM)),
        persistent_workers=workers > 0,
        pin_memory=DEVICE == "cuda",
        **options,
    )
    return lambda: (
        batch | {"pixel_values": normalised(batch["pixel_values"].to(DEVICE, non_blocking=True))} for batch in loader
    )


def cached_peers(rows, side, change):
    """Pictures that were resized beforehand lie in a mapped array."""
    files = list({row["image"]: None for row in rows})
    resize = v2.Compose([v2.Resize(side, v2.InterpolationMode.BICUBIC), v2.CenterCrop(side)])
    np.save(f"{side}.npy", np.stack([resize(torchvision.io.decode_image(file, mode="RGB")) for file in files]))
    pixels = torch.from_numpy(np.load(f"{side}.npy", mmap_mode="c"))
    numbered = [row | {"image": files.index(row["image"])} for row in rows]
    return {
        f"DataLoader + mapped array, {workers} workers": peer(
            numbered, lambda at: change(pixels[at]), workers=workers, shuffle=True
        )
        for workers in (0, WORKERS)
    }


def ours(rows, batch=BATCH, **options):
    Path("rows.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    made = Loader(
        "rows.jsonl",
        {"image": ImageField(**options), "text": TextField(tokenizer=MINILM)},
        batch,
        shuffle=True,
        device=DEVICE,
    )
    return lambda: made


def decoding(rows, then=len, **options):
    def decode(row):
        then(simplejpeg.decode_jpeg(Path(row["image"]).read_bytes(), **options))

    def run():
        with ThreadPoolExecutor(WORKERS) as pool:
            return list(pool.map(decode, rows))

    return rate(run, len(rows), on_device=False)


def coco_rows():
    rows = [row for split in ("train", "val") for row in read(data(f"coco/captions_{split}.json"))]
    return [{"image": str(data("coco") / row["image"]), "text": row["text"]} for row in rows][: 24 * BATCH]


def packed_peers(rows):
    import datasets
    import litdata
    import webdataset
    from litdata.streaming.cache import Cache

    embedded = [row | {"image": Path(row["image"]).read_bytes()} for row in rows]
    datasets.disable_progress_bars()
    datasets.Dataset.from_list(embedded).save_to_disk("arrow")
    with webdataset.ShardWriter("shard-%d.tar", maxcount=2 * BATCH, verbose=0) as shards:
        for at, row in enumerate(embedded):
            shards.write({"__key__": str(at), "image": row["image"], "txt": row["text"]})
    tars = webdataset.WebDataset(sorted(map(str, Path().glob("shard-*.tar"))), shardshuffle=100).shuffle(200)
    with contextlib.redirect_stdout(io.StringIO()):
        chunks = Cache(str(Path("lit").absolute()), chunk_size=2 * BATCH)
        for at, row in enumerate(embedded):
            chunks[at] = row
        chunks.done()
        chunks.merge()
    return {
        "datasets + torchvision.io": peer(datasets.load_from_disk("arrow"), by_torchvision, shuffle=True),
        "webdataset + torchvision.io": peer(tars.map(lambda row: row | {"text": row["txt"].decode()}), by_torchvision),
        "litdata + torchvision.io": peer(
            litdata.StreamingDataset(str(Path("lit").absolute()), shuffle=True), by_torchvision
        ),
    }


def coco():
    rows = coco_rows()
    peers = {
        "DataLoader + PIL": peer(rows, by_pillow, shuffle=True),
        "DataLoader + torchvision.io": peer(rows, by_torchvision, shuffle=True),
    }
    peers |= packed_peers(rows)
    loader = ours(rows)
    rates = {name: rate(batches, len(rows)) for name, batches in (peers | {"sennit": loader}).items()}
    resizing = decoding(rows, functools.partial(fit, settings=PixelSettings()))
    found = medians(rates | {"limit: decoding and resizing": resizing, "limit: decoding alone": decoding(rows)})
    report("COCO JPEGs and captions", "samples/s", found, max(peers, key=found.get))
    batch = next(iter(loader())).to("cpu")
    expected = normalised(torch.stack([by_pillow(rows[at]["image"]) for at in batch.ids]))
    print(f"  {((batch['pixel_values'] - expected) / SCALE).abs().mean():.4f}/255 from PIL's pixels")


def cached():
    rows = coco_rows() * 3
    pixels = torch.zeros(BATCH, 3, 224, 224, dtype=torch.uint8, device=DEVICE)
    out = pixels.float()
    limit = rate(lambda: (out.copy_(pixels) for _ in range(100)), 100 * BATCH, on_device=False)
    works = {
        "a fixed crop": (cached_peers(rows, 224, lambda picture: picture), {}),
        "random crops from 256 px": (cached_peers(rows, 256, RANDOM_CROP), {"augment": "crop", "presize": 256}),
    }
    for title, (peers, settings) in works.items():
        contenders = peers | {"sennit": ours(rows, cache=True, **settings)}
        rates = {name: rate(batches, len(rows)) for name, batches in contenders.items()}
        found = medians(rates | {"limit: turning bytes into floats": limit})
        report(f"From a cache, with {title}", "samples/s", found, max(peers, key=found.get))


def large():
    rows, rng = coco_rows()[:40:5], np.random.default_rng(0)
    for at, row in enumerate(rows):  # Enlarged, with a sensor's noise, so that the files have a camera's size.
        pixels = np.array(Image.open(row["image"]).convert("RGB").resize((4000, 3000))) + rng.integers(
            -4, 5, (3000, 4000, 1), np.int16
        )
        Image.fromarray(pixels.clip(0, 255).astype(np.uint8)).save(f"{at}.jpg", quality=92)
        row["image"] = f"{at}.jpg"
    rows *= 8
    contenders = {
        "DataLoader + PIL with draft": peer(rows, functools.partial(by_pillow, draft=True), batch=8),
        "sennit": ours(rows, 8),
    }
    found = medians(
        {name: rate(each, len(rows)) for name, each in contenders.items()}
        | {"limit: decoding at 1/8": decoding(rows, min_height=375)}
    )
    report("12 MP JPEGs", "samples/s", found, "DataLoader + PIL with draft")


def video():
    for seconds in (2, 10):  # About what phones and streaming sites write, and x264's default.
        _video(seconds)


def _video(seconds):
    from torchcodec.decoders import VideoDecoder

    photo = np.array(Image.open(coco_rows()[0]["image"]).convert("RGB").resize((1400, 700)))
    with av.open("minute.mp4", "w") as clip:
        stream = clip.add_stream("libx264", rate=25, options={"preset": "veryfast"})
        stream.width, stream.height, stream.gop_size = 640, 360, 25 * seconds
        for at in range(1500):
            clip.mux(
                stream.encode(
                    av.VideoFrame.from_ndarray(photo[at // 5 : at // 5 + 360, at // 2 : at // 2 + 640].copy(), "rgb24")
                )
            )
        clip.mux(stream.encode())

    def theirs(seek_mode):
        clip = VideoDecoder("minute.mp4", seek_mode=seek_mode, num_ffmpeg_threads=1)
        frames = clip.get_frames_at([int((at + 0.5) * len(clip) / 8) for at in range(8)]).data
        return [normalised(RESIZE(frames))]

    loader = Loader([{"video": "minute.mp4"}], {"video": VideoField(frames=8)}, workers=0)
    peers = {
        f"torchcodec, {mode}": rate(functools.partial(theirs, mode), 1, False) for mode in ("exact", "approximate")
    }
    found = medians(peers | {"sennit": rate(lambda: loader, 1, False)})
    title = f"8 frames from a one-minute clip with a keyframe every {seconds} s"
    report(title, "clips/s on one core", found, max(peers, key=found.get))


MEASURE = """
import psutil, time
own = psutil.Process()
print(time.time() - float(sys.argv[3]), sum(each.memory_full_info().pss for each in [own, *own.children()]) / 1e6)
"""
OUR_START = """
import sys
from sennit.data import ImageField, Loader, TextField
batches = iter(Loader(sys.argv[1], {"image": ImageField(), "text": TextField(tokenizer=sys.argv[2])}, 64, shuffle=True))
next(batches)
"""
THEIR_START = f"""
import json, sys, torch, torchvision.io
from torchvision.transforms import v2
from transformers import AutoTokenizer
tokenizer = AutoTokenizer.from_pretrained(sys.argv[2], local_files_only=True)
scale = v2.Compose([v2.ToDtype(torch.float32, True), v2.Normalize({MEAN}, {STD})])
steps = v2.Compose([v2.Resize(224, 3), v2.CenterCrop(224)])
def collate(rows):
    pixels = torch.stack([steps(torchvision.io.decode_image(row["image"], mode="RGB")) for row in rows])
    return pixels, tokenizer([row["text"] for row in rows], padding=True, return_tensors="pt")
rows = list(map(json.loads, open(sys.argv[1])))
batches = iter(torch.utils.data.DataLoader(rows, 64, True, num_workers={WORKERS}, collate_fn=collate))
scale(next(batches)[0])
"""


def start():
    ours(coco_rows())
    scripts = {
        "DataLoader + torchvision + AutoTokenizer": THEIR_START,
        "sennit": OUR_START,
        "limit: import torch": "import sys, torch",
    }
    rounds = [
        {name: in_a_new_process(each + MEASURE, "rows.jsonl", MINILM, time.time()) for name, each in scripts.items()}
        for _ in range(3)
    ]
    for at, unit in enumerate(("seconds", "MB")):
        report(
            "Start to first batch",
            unit,
            {name: statistics.median(each[name][at] for each in rounds) for name in scripts},
            next(iter(scripts)),
        )


ALL = {"coco": coco, "cached": cached, "large": large, "video": video, "start": start}
