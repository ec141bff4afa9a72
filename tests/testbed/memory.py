"""Measures a process's private memory, which leaves out mapped staging files. Linux only."""

import re
import threading
from pathlib import Path
from typing import Self

_SAMPLE_SECONDS = 0.01


def private_mib() -> float:
    kib = re.findall(r"Rss(?:Anon|Shmem):\s+(\d+)", Path("/proc/self/status").read_text())
    return sum(map(int, kib)) / 1024


class PeakGrowth:
    """How far private memory rose above its level at the start of the block, in `mib`."""

    def __enter__(self) -> Self:
        self.mib, self._start, self._done = 0.0, private_mib(), threading.Event()
        self._thread = threading.Thread(target=self._sample, daemon=True)
        self._thread.start()
        return self

    def __exit__(self, *_: object) -> None:
        self._done.set()
        self._thread.join()

    def _sample(self) -> None:
        while not self._done.wait(_SAMPLE_SECONDS):
            self.mib = max(self.mib, private_mib() - self._start)
