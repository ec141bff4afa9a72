"""The thread that syncs. A slow disk so holds up the receipts, and neither a `get` nor any other message."""

from collections.abc import Callable

from federation.protocol.core import Life
from federation.runtime import log
from federation.runtime.driver import Driver

_LONGEST_SLEEP_SECONDS = 3600.0


class Syncer:
    def __init__(self, driver: Driver, dispatch: Callable[[], None]) -> None:
        self._driver, self._core, self._dispatch = driver, driver.core, dispatch
        self.join: Callable[[float], None] = lambda seconds: None

    def start(self) -> None:
        self.join = self._driver.system.spawn("fedbus-syncer", self._run)

    def _run(self) -> None:
        driver = self._driver
        try:
            while self._core.life() < Life.SILENT and driver.may_commit:
                if (left := self._core.sync_due_at - driver.system.now()) <= 0:
                    driver.sync()
                    self._dispatch()
                driver.tidy()
                if left > 0:
                    driver.sync_signal.sleep(min(left, _LONGEST_SLEEP_SECONDS))
        except Exception as error:
            log.exception("syncing failed")
            driver.apply(self._core.fail, error)
