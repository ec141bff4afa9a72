"""Puts a relay together, runs its chores, and takes it apart."""

import threading
import time
from collections.abc import Callable, Sequence
from contextlib import ExitStack, closing
from dataclasses import dataclass
from pathlib import Path

import msgspec

from federation.errors import BrokerError, ConfigError, FederationError
from federation.party import as_party
from federation.relay import log
from federation.relay.certificates import Certificate
from federation.relay.ledger import VERSION, Ledger, claim_ledger, read_ledger, write_ledger
from federation.relay.login import Shared
from federation.relay.logins import Logins
from federation.relay.members import Members
from federation.relay.metrics import Metrics
from federation.relay.quota import Quota
from federation.relay.routes import Routes
from federation.relay.server import Server
from federation.relay.sessions import Sessions
from federation.relay.spool import Spool
from federation.relay.store import Store
from mq_backends import BackendError, Settings, Topic
from mq_backends.proxies import address_of
from mq_backends.settings import redact

_RECOUNT_SECONDS, _STOP_SECONDS = 60, 5
_LOW_PORT = "a port below 1024 needs the capability CAP_NET_BIND_SERVICE; or forward it to a higher one"


@dataclass(frozen=True, kw_only=True)
class Plan:
    file: Path
    host: str
    port: int
    certificate: Certificate | None
    nodes: Sequence[Settings]
    state_dir: Path
    quota: int
    keep_for: float


class Relay:
    def __init__(self, plan: Plan) -> None:
        """Listens at once. Raises `FederationError` if the file, the address or the backend is of no use."""
        self.members = Members(plan.file)
        self._certificate = certificate = plan.certificate
        self._stopped, self._is_healthy = threading.Event(), True
        with ExitStack() as undo:
            try:
                self._server = Server(plan.host, plan.port, (lambda: certificate.context) if certificate else None)
            except (OSError, UnicodeError) as error:
                cause = _LOW_PORT if isinstance(error, PermissionError) else getattr(error, "strerror", error)
                raise ConfigError(f"cannot listen on {address_of(plan.host, plan.port)}: {cause}") from None
            undo.callback(self._server.close)
            self.port = self._server.port
            try:
                plan.state_dir.mkdir(mode=0o700, parents=True, exist_ok=True)
                (self._ledger_path, self._ledger_lock), self._saved = claim_ledger(plan.state_dir), b""
            except OSError as error:
                raise ConfigError(f"cannot write in {plan.state_dir}: {error.strerror}; give --state-dir") from None
            undo.callback(self._ledger_lock.release)
            ledger = read_ledger(self._ledger_path)
            self.members.ever_listed |= set(map(as_party, ledger.ever_listed))
            self._store = undo.enter_context(closing(Store(plan.nodes)))
            try:
                self._store.check()
            except BackendError as error:
                address = ", ".join(redact(node.url) for node in plan.nodes)
                raise BrokerError(f"cannot use the broker at {address}: {error}") from None
            self._quota = Quota(plan.quota, self._store, self._most_lent, ledger.batches, ledger.counts)
            self._quota.look_at_disk()
            self._shared = Shared(self.members, self._quota, Spool(plan.state_dir), Metrics(plan.state_dir))
            self._sessions = Sessions(self._store, plan.keep_for)
            self._logins = Logins(self._store, self._sessions, self._shared)
            self._save()
            undo.pop_all()

    def run(self) -> None:
        """Until Ctrl-C."""
        chores: list[tuple[float, Callable[[], object]]] = [
            (1, self.members.follow),
            (0.5, self._logins.tidy),
            (2, self._check_backend),
            (2, self._save),
            (_RECOUNT_SECONDS, self._quota.recount),
            (min(1, self._sessions.pause), self._logins.renew_leases),
            (self._sessions.pause, lambda: self._sessions.sweep(self._on_removed)),
            *([(2, self._certificate.follow)] if self._certificate else []),
        ]
        # A thread for each, so that one which waits for a broker holds up no other.
        threads = [_start(self._repeat, *chore) for chore in chores]
        try:
            routes = Routes(self._server, self._logins, self._shared, lambda: self._is_healthy)
            self._server.run(routes.serve, self._stopped.is_set)
        finally:
            self._stopped.set()
            self._server.close()
            threads += [_start(self._logins.forget, login) for login in self._logins.open_ones()]
            deadline = time.monotonic() + _STOP_SECONDS
            for thread in threads:
                thread.join(max(0, deadline - time.monotonic()))
            self._save()
            self._store.close()
            self._ledger_lock.release()

    def _repeat(self, seconds: float, chore: Callable[[], object]) -> None:
        while not self._stopped.is_set():
            try:
                chore()
            except BackendError as error:
                log.warning("the backend failed: %s", error)
            except (FederationError, OSError) as error:
                log.warning("%s", error)
            except Exception:
                log.exception("a chore failed")
            self._stopped.wait(seconds)

    def _check_backend(self) -> None:
        is_healthy = False
        try:
            self._store.check()
            self._quota.look_at_disk()
            is_healthy = True
        finally:
            self._is_healthy = is_healthy

    def _most_lent(self) -> dict[str, int]:
        return self._logins.most_lent()

    def _on_removed(self, topics: list[Topic]) -> None:
        self._shared.metrics.count("removed_sessions_total")
        for topic in topics:
            self._quota.on_taken(topic.name)

    def _save(self) -> None:
        listed = sorted(map(str, self.members.ever_listed))
        content = self._quota.snapshot(lambda *charges: msgspec.json.encode(Ledger(VERSION, listed, *charges)))
        if content != self._saved:
            write_ledger(self._ledger_path, content)
            self._saved = content


def _start(work: Callable[..., object], *arguments: object) -> threading.Thread:
    (thread := threading.Thread(target=work, args=arguments, name="fedbus-relay-chore", daemon=True)).start()
    return thread
