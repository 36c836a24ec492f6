"""`sennit serve` under load, beside a plain FastAPI wrapper. The clients run on the same cores as the server."""

import asyncio
import itertools
import socket
import subprocess
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from urllib.request import urlopen

import aiohttp
import numpy as np
import psutil

import sennit
from benchmarks.common import ROUNDS, data, report
from sennit.training.devices import Compute

MODEL = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
CLIENTS, SECONDS, SOAK_SECONDS = 32, 8, 300
DTYPES = {"fp32": "float32", "bf16": "bfloat16"}


@dataclass
class Load:
    seconds: float = 0
    latencies: list[float] = field(default_factory=list)
    failures: int = 0
    largest_difference: float = 0


def sentences() -> list[str]:
    return [row["sentence"] for row in sennit.data.read(str(data("sst2") / "dev.tsv"))]


@contextmanager
def server(precision: str, is_plain: bool = False) -> Iterator[tuple[str, psutil.Process]]:
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = str(probe.getsockname()[1])
    ours = ["sennit", "serve", MODEL, "--port", port, "--precision", precision, "--device", "cpu"]
    arguments = ["benchmarks.plain_server", MODEL, port, DTYPES[precision]] if is_plain else ours
    with subprocess.Popen([sys.executable, "-m", *arguments], stderr=subprocess.DEVNULL) as process:
        try:
            while process.poll() is None:
                with suppress(OSError), urlopen(f"http://127.0.0.1:{port}/health"):
                    break
                time.sleep(0.2)
            yield f"http://127.0.0.1:{port}/predict", psutil.Process(process.pid)
        finally:
            process.terminate()


def load(address: str, clients: int, seconds: float, texts: list[str], wanted: list[float] | None = None) -> Load:
    """Each client sends one sentence at a time, and the next as soon as it has the answer."""
    found, numbers, began = Load(), itertools.cycle(range(len(texts))), time.perf_counter()

    async def client(session: aiohttp.ClientSession) -> None:
        while (sent := time.perf_counter()) < began + seconds:
            number = next(numbers)
            try:
                async with session.post(address, json={"rows": [{"text": texts[number]}]}) as response:
                    positive = (await response.json())["results"][0]["probabilities"]["POSITIVE"]
            except (aiohttp.ClientError, KeyError):
                found.failures += 1
                continue
            found.latencies.append(time.perf_counter() - sent)
            if wanted:
                found.largest_difference = max(found.largest_difference, abs(positive - wanted[number]))

    async def run() -> None:
        async with aiohttp.ClientSession() as session:
            await asyncio.gather(*(client(session) for _ in range(clients)))

    asyncio.run(run())
    found.seconds = time.perf_counter() - began
    return found


def throughput() -> None:
    texts = sentences()
    for precision in dict.fromkeys(("fp32", Compute.choose("cpu").precision)):
        with server(precision, is_plain=True) as (plain, _), server(precision) as (ours, _):
            addresses = {"plain FastAPI": plain, "sennit": ours}
            for address in addresses.values():
                load(address, CLIENTS, 3, texts)
            for clients, seconds in ((CLIENTS, SECONDS), (1, SECONDS / 4)):
                rounds = [
                    {name: load(at, clients, seconds, texts) for name, at in addresses.items()} for _ in range(ROUNDS)
                ]
                rates = {
                    name: np.median([len(run[name].latencies) / run[name].seconds for run in rounds])
                    for name in addresses
                }
                title = f"DistilBERT on SST-2 sentences in {precision}, {clients} at a time"
                report(title, "requests/s", rates, "plain FastAPI")
                waits = {name: np.concatenate([run[name].latencies for run in rounds]) for name in addresses}
                report(
                    title,
                    "ms",
                    {f"{name}, p{p}": 1000 * np.percentile(waits[name], p) for name in addresses for p in (50, 99)},
                )


def soak() -> None:
    texts = sentences()
    results = sennit.load(MODEL, precision="fp32").predict([{"text": text} for text in texts])
    wanted, loads, memory = [result["probabilities"]["POSITIVE"] for result in results], [], {}
    with server("fp32") as (address, process):
        for minute in range(1, 1 + SOAK_SECONDS // 60):
            loads.append(load(address, CLIENTS, 60, texts, wanted))
            memory[f"after minute {minute}"] = process.memory_info().rss / 1e6
    totals = {"answered": sum(len(run.latencies) for run in loads), "failed": sum(run.failures for run in loads)}
    totals["largest difference from predict, in millionths"] = 1e6 * max(run.largest_difference for run in loads)
    report(f"{CLIENTS} clients for {SOAK_SECONDS} s", "requests", totals)
    report("The server's memory", "MB", memory)


ALL = {"serve": throughput, "serve-soak": soak}
