"""Totals for Prometheus. They name no party and no session, but show when and how much the federation works."""

import hmac
import secrets
import threading
from collections import Counter
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path

from federation.config.editing import create

TOKEN_FILE = "metrics.token"

_COUNTERS = {
    "stored_messages_total": "Messages taken from parties.",
    "stored_bytes_total": "Their bytes. A shared message counts once.",
    "sent_messages_total": "Messages passed on to parties.",
    "sent_bytes_total": "Their bytes.",
    "logins_total": "Logins that were accepted.",
    "refusals_total": "Requests that were refused.",
    "removed_sessions_total": "Sessions that were removed as abandoned.",
}
_GAUGES = {
    "parties": "Parties that the file lists.",
    "logins": "Logins that are open.",
    "connections": "Connections of parties.",
    "strangers": "Connections that have not proved a login.",
    "charged_bytes": "Bytes that count towards quotas. Those that were taken leave it within a minute.",
}


class Metrics:
    def __init__(self, folder: Path) -> None:
        self._totals, self._lock = Counter[str](), threading.Lock()
        with suppress(FileExistsError):
            create(folder / TOKEN_FILE, secrets.token_urlsafe(), is_secret=True)
        self._token = (folder / TOKEN_FILE).read_bytes().strip()

    def admits(self, authorization: str) -> bool:
        """An address would not do, since behind a proxy every caller seems to be near."""
        return bool(self._token) and hmac.compare_digest(authorization.encode(), b"Bearer " + self._token)

    def count(self, name: str) -> None:
        with self._lock:
            self._totals[name] += 1

    def on_stored(self, size: int) -> None:
        with self._lock:
            self._totals["stored_messages_total"] += 1
            self._totals["stored_bytes_total"] += size

    def on_sent(self, size: int) -> None:
        with self._lock:
            self._totals["sent_messages_total"] += 1
            self._totals["sent_bytes_total"] += size

    def page(self, gauges: Mapping[str, int]) -> str:
        return "".join(
            f"# HELP fedbus_relay_{name} {meaning}\n# TYPE fedbus_relay_{name} {kind}\n"
            f"fedbus_relay_{name} {values[name]}\n"
            for kind, meanings, values in [("counter", _COUNTERS, self._totals), ("gauge", _GAUGES, gauges)]
            for name, meaning in meanings.items()
        )
