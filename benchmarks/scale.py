"""What must not grow with the data or the length of a run: memory, a second start, a resume, the doctor."""

import time
from pathlib import Path

import psutil

import sennit
from benchmarks.common import MINILM, in_a_new_process, medians, report
from sennit.data import TextField
from tests.helpers import classify_config, opened, write_memes

PROBE = """
import itertools, sys, threading, time, psutil
from sennit.data import LabelField, Loader, TextField
own, peak = psutil.Process(), [0]
def private():
    return int(next(line for line in open("/proc/self/status") if line.startswith("RssAnon")).split()[1]) / 1e3
def watch():
    while True:
        peak[0] = max(peak[0], private())
        time.sleep(0.02)
text = TextField(tokenizer=sys.argv[2])
text.fit([], None)
before = private()
threading.Thread(target=watch, daemon=True).start()
began = time.perf_counter()
loader = Loader(sys.argv[1], {"text": text, "label": LabelField()}, 64, shuffle=True, workers=int(sys.argv[3]))
if sys.argv[4] == "late":
    loader.load_state_dict(loader.state_dict() | {"step": len(loader) - 300})
batches = iter(loader)
next(batches)
seconds = time.perf_counter() - began
for _ in itertools.islice(batches, 290):
    pass
print(seconds, max(peak[0], private()) - before)
"""


def write_table(count: int) -> str:
    with Path(f"{count}.csv").open("w") as file:
        file.write("id,text,label\n")
        file.writelines(
            f"{n},a photo of thing number {n} beside a quiet street in the morning,{n % 10}\n" for n in range(count)
        )
    return f"{count}.csv"


def rows():
    TextField(tokenizer=MINILM).fit([], None)
    for count in (200_000, 2_000_000):
        table = write_table(count)
        first, second, many, late = (
            in_a_new_process(PROBE, table, MINILM, *how) for how in ((2, "new"), (1, "new"), (8, "new"), (1, "late"))
        )
        report(
            f"{count:,} rows",
            "seconds to the first batch",
            {"first start, with indexing": first[0], "second start": second[0], "resume late in the epoch": late[0]},
        )
        report(
            f"{count:,} rows",
            "MB more private memory, at its peak",
            {"first start": first[1], "1 worker": second[1], "8 workers": many[1]},
        )


def doctor():
    def config(count):
        data = {"train": write_table(count), "val": write_table(500), "fields": {"text": {}, "label": {}}}
        return {
            "task": "classify",
            "data": data,
            "model": {"type": "hf", "name": MINILM},
            "trainer": {"steps": 20, "check": False},
        }

    def timed(action):
        def run():
            began = time.perf_counter()
            action()
            return time.perf_counter() - began

        return run

    small, large = config(2000), config(2_000_000)
    opened(large)
    sennit.check(small)
    contenders = {
        "load the model and train 20 steps": lambda: sennit.train(small, "data.val=null", overwrite=True),
        "check, 2,000 rows": lambda: sennit.check(small),
        "check, 2 million rows": lambda: sennit.check(large),
    }
    report(
        "The default check",
        "seconds",
        medians({name: timed(each) for name, each in contenders.items()}),
        next(iter(contenders)),
    )


def memory():
    seen = {}

    @sennit.register("watch_memory")
    class Watch(sennit.Callback):
        def on_step(self, step):
            if step in (1000, 5000, 10_000):
                seen[f"step {step:,}"] = psutil.Process().memory_info().rss / 1e6

    trainer = {"steps": 10_000, "batch_size": 4, "eval_every": 1000, "check": False, "callbacks": "watch_memory"}
    sennit.train(classify_config(write_memes(Path("memes").absolute()), trainer=trainer, data__workers=1))
    report("Memory over a long run", "MB", seen, "step 1,000")


ALL = {"rows": rows, "doctor": doctor, "memory": memory}
