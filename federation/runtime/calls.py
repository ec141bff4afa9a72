"""What the blocking calls share: their arguments, their progress reports, and the loop that waits."""

import math
from collections.abc import Callable, Iterable
from functools import partial

from msgspec import Struct

from federation.errors import FederationError, PeerLostError, TransferTimeoutError
from federation.party import Party
from federation.progress import Progress, ProgressCallback
from federation.protocol.effects import Pause, Result, Ticket
from federation.runtime import log
from federation.runtime.driver import Driver

_REPORT_SECONDS = 0.1
_DIAGNOSIS_SECONDS = 3.0


class Call(Struct):
    began: float
    name: str = ""
    tag: str = ""
    deadline: float = math.inf
    callback: ProgressCallback | None = None
    is_inner: bool = False
    """Whether it is one step of a longer call, which answers for `egress`, and which may repeat its sends."""
    _next_report_at: float = -math.inf
    _reported: dict[tuple[Party, str, str], Progress] = {}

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
        self._asking: dict[Party, list[Callable[[str | None], None]]] = {}
        """By party, those that await the diagnosis that is under way."""
        self._lock = driver.system.lock()

    def wait(
        self, ticket: Ticket[Result], call: Call | None = None, is_cancelled: Callable[[], bool] | None = None
    ) -> Result:
        if ticket.result is not None:
            return ticket.result
        driver, core, system = self.driver, self.driver.core, self.driver.system
        signal, reports = system.signal(), call is not None and call.callback is not None
        try:
            while isinstance(outcome := driver.apply(core.poll, ticket, signal.set), Pause):
                if not core.is_committed or core.due_at < math.inf:
                    self.settle()
                if report := outcome.report:
                    self._ask(report, partial(_warn, report))
                if call and reports and call.is_report_due(system.now()):
                    call.report(driver.apply(core.progress, ticket))
                signal.sleep(min(outcome.until - system.now(), _REPORT_SECONDS if reports else math.inf))
                if ticket.result is not None:
                    return ticket.result
                if is_cancelled and is_cancelled():
                    raise FederationError("the call was cancelled")
        except BaseException as error:
            driver.apply(core.end_wait, ticket, error)
            if isinstance(error, PeerLostError | TransferTimeoutError):
                raise self.diagnosed(error) from None
            raise
        return outcome

    def settle(self) -> None:
        """Performs what the latest events have asked for. A commit that fails is tried again with the next."""
        self.driver.commit()
        self.dispatch()

    def diagnosed(self, error: FederationError) -> FederationError:
        """With what the broker says of the way to the error's peer, if it says so in time."""
        system, found = self.driver.system, list[str | None]()
        signal, until = system.signal(), system.now() + _DIAGNOSIS_SECONDS

        def on_answer(diagnosis: str | None) -> None:
            found.append(diagnosis)
            signal.set()

        self._ask(error, on_answer)
        while not found and (left := until - system.now()) > 0:
            signal.sleep(left)
        return _with(error, found[0] if found else None)

    def _ask(self, error: FederationError, then: Callable[[str | None], None]) -> None:
        """An admin API may take long. Under asyncio many calls share this thread, so another one asks."""

        def ask() -> None:
            diagnosis = self._diagnose(error.peer)
            with self._lock:
                waiting = self._asking.pop(error.peer)
            for each in waiting:
                each(diagnosis)

        if error.peer is None:
            return then(None)
        if not self.driver.system.caller().can_be_cancelled:
            return then(self._diagnose(error.peer))
        with self._lock:
            if error.peer not in self._asking:
                self.driver.system.spawn("fedbus-diagnosis", ask)
            self._asking.setdefault(error.peer, []).append(then)


def _warn(report: FederationError, diagnosis: str | None) -> None:
    log.warning("%s", _with(report, diagnosis))


def _with(error: FederationError, diagnosis: str | None) -> FederationError:
    if diagnosis:
        error.args = (f"{error.args[0]}; {diagnosis}",)
    return error
