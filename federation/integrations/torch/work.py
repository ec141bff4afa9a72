"""The handle on a call that is under way."""

from concurrent.futures import Future, wait
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist

from federation.integrations.torch.world import World


class Work(dist.Work):  # type: ignore[misc]
    def __init__(self, world: World, future: Future[None], outputs: list[torch.Tensor], sources: list[int]) -> None:
        """A receive puts its sender's rank into `sources`."""
        super().__init__()
        self._world, self._future, self._outputs, self._sources = world, future, outputs, sources

    def wait(self, timeout: timedelta | None = None) -> bool:
        """To torch, a timeout of zero is none."""
        seconds = timeout.total_seconds() if timeout else None
        try:
            is_done = self._future.done() or bool(wait([self._future], seconds).done)
        except BaseException as interruption:  # After Ctrl-C, the call must not go on behind the script's back.
            self._world.fail(interruption)
            raise
        if not is_done:
            raise dist.DistBackendError(f"the call has not ended within {seconds:g} s, and is still under way")
        self._future.result()
        return True

    def get_future(self) -> Any:
        """Only an error that a callback raises reaches torch's C++ code, such as that of DistributedDataParallel."""
        ended = torch.futures.Future()
        result = ended.then(lambda _: self.result())
        self._future.add_done_callback(lambda _: ended.set_result(None))
        return result

    def result(self) -> list[torch.Tensor]:
        self.wait()
        return self._outputs

    def is_completed(self) -> bool:
        return self._future.done()

    def exception(self) -> BaseException | None:
        return self._future.exception() if self._future.done() else None

    def is_success(self) -> bool:
        return self.exception() is None

    def source_rank(self) -> int:
        self.wait()
        if not self._sources:
            raise ValueError("only a receive has a source rank")
        return self._sources[0]

    _source_rank = source_rank
