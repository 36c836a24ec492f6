"""Worker processes, and how many of them a rank may have."""

import os
import signal
import threading
import time
from collections.abc import Callable
from concurrent.futures import Executor


def cores_of_rank() -> int:
    """Returns this rank's share of the machine's cores."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    return max(1, cores // int(os.environ.get("LOCAL_WORLD_SIZE", 1)))


def process_pool(count: int, start: Callable[[], None] | None = None) -> Executor:
    """Returns processes that each call `start`, and end when this one does. They do not run the user's script again."""
    import loky

    return loky.ProcessPoolExecutor(count, initializer=_begin, initargs=(os.getpid(), start))


def _begin(parent: int, start: Callable[[], None] | None) -> None:
    import psutil

    def end_with_parent() -> None:
        while psutil.pid_exists(parent):
            time.sleep(1)
        os._exit(1)

    for number in (signal.SIGINT, signal.SIGTERM):  # The trainer finishes its step on these, and needs its data.
        signal.signal(number, signal.SIG_IGN)
    threading.Thread(target=end_with_parent, daemon=True).start()
    if start:
        start()
