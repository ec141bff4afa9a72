"""What the blocking calls share: their arguments, their progress reports, and the loop that waits."""

import math
from collections.abc import Callable, Iterable

from federation.errors import FederationError, PeerLostError, TransferTimeoutError
from federation.party import Party
from federation.progress import Progress, ProgressCallback
from federation.protocol.waiting import Wait
from federation.runtime import log
from federation.runtime.driver import Driver

_REPORT_SECONDS = 0.1


class Call:
    def __init__(
        self,
        now: float,
        name: str = "",
        tag: str = "",
        timeout: float | None = None,
        progress: ProgressCallback | None = None,
    ) -> None:
        self.name, self.tag, self.began = name, tag, now
        self.deadline = math.inf if timeout is None else now + timeout
        self.callback = progress
        self._next_report_at = -math.inf
        self._reported: dict[tuple[Party, str, str], Progress] = {}

    def is_report_due(self, now: float) -> bool:
        """True ten times a second at most."""
        if self.callback is None or now < self._next_report_at:
            return False
        self._next_report_at = now + _REPORT_SECONDS
        return True

    def report(self, news: Iterable[Progress]) -> None:
        for progress in news:
            if self.callback and self._reported.get(key := (progress.peer, progress.name, progress.tag)) != progress:
                self._reported[key] = progress
                self.callback(progress)


class Waiter:
    def __init__(self, driver: Driver, dispatch: Callable[[], None], diagnose: Callable[[Party], str | None]) -> None:
        self.driver, self.dispatch, self._diagnose = driver, dispatch, diagnose

    def wait(self, wait: Wait, call: Call | None = None, progress: Callable[[], list[Progress]] = list) -> None:
        driver, system = self.driver, self.driver.system
        signal = system.signal()
        wait.wake = signal.set
        pause, longest = _REPORT_SECONDS, _REPORT_SECONDS if call and call.callback else wait.longest_pause
        try:
            while not driver.apply(wait.poll):
                driver.commit()
                self.dispatch()
                if report := wait.report:
                    wait.report = None
                    log.warning("%s", self.diagnosed(report))
                if call and call.is_report_due(system.now()):
                    call.report(driver.apply(progress))
                signal.sleep(min(pause, wait.deadline - system.now()))
                pause = min(2 * pause, longest)
        except (PeerLostError, TransferTimeoutError) as error:
            raise self.diagnosed(error) from None
        finally:
            driver.apply(wait.end)

    def diagnosed(self, error: FederationError) -> FederationError:
        """With what the broker says of the way to the error's peer."""
        if error.peer and (diagnosis := self._diagnose(error.peer)):
            error.args = (f"{error.args[0]}; {diagnosis}",)
        return error
