"""What a connection does now and then: it keeps the core's time, looks at the disk and posts its status."""

from contextlib import suppress

from federation.runtime.driver import Driver
from federation.runtime.posting import StatusFile


class Upkeep:
    def __init__(self, driver: Driver) -> None:
        self._driver, self._status = driver, StatusFile(driver)
        self.due_at, self.is_idle = driver.system.now() + driver.clock.tick, False

    def run(self) -> None:
        driver = self._driver
        driver.look_for_deletion()
        driver.commit()
        if driver.is_untidy():
            driver.sync_signal.set()
        with suppress(OSError):
            driver.apply(driver.core.on_measured, driver.area.top.free_bytes())
        driver.area.values.remove_spares()
        driver.area.values.remove_again()
        self._status.update()
        self.is_idle = not self._status.is_watched and driver.apply(driver.core.is_idle)
        self.due_at = driver.system.now() + (driver.clock.idle_tick if self.is_idle else driver.clock.tick)

    def hasten(self) -> bool:
        """For when it was idle. Whether it no longer is."""
        driver = self._driver
        if not (is_idle := driver.apply(driver.core.is_idle)):
            self.is_idle, self.due_at = False, min(self.due_at, driver.system.now() + driver.clock.tick)
        return not is_idle
