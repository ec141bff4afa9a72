"""The workloads over fedbus, sealed and audited, and otherwise with its default settings."""

import hashlib
import sys
from pathlib import Path
from typing import Any

import federation
from benchmarks.setups import IDS, list_at_relay
from benchmarks.workloads import PARTITIONS, main
from federation import Table
from federation.wire.keys import PrivateKey


def _key(session: str, role: str) -> PrivateKey:
    """Derived, so that the two processes need not exchange anything first. They guard only random numbers."""
    return PrivateKey(hashlib.sha512(f"{session} {role}".encode()).digest())


class Fedbus:
    def __init__(self, session: str, role: str, folder: str, brokers: Any) -> None:
        key_file = Path(folder, "private.key")
        key_file.write_text(_key(session, role).reveal())
        members = [{"role": each, "id": IDS[each], "public_key": str(_key(session, each).public)} for each in IDS]
        list_at_relay(brokers[role]["broker"], members)
        config = {"session": session, "party": f"{role}:{IDS[role]}", "parties": members, "private_key": key_file}
        self._fed = federation.connect(config, state_dir=folder, broker=brokers[role]["broker"])
        self._peer, self._is_columnar = self._fed.parties(), sys.argv[1:2] == ["arrow"]

    def put(self, name: str, step: int, value: Any) -> None:
        self._fed.remote(value, name, step, self._peer)

    def get(self, name: str, step: int) -> Any:
        return self._fed.get(name, step, self._peer)[0]

    def table(self, rows: Any, *, columnar: bool) -> Table:
        if not columnar:
            return Table.from_pairs(list(enumerate(rows)), PARTITIONS)
        columns = {f"x{index}": column for index, column in enumerate(rows.T)}
        return Table.from_arrow({"key": range(len(rows)), **columns}, PARTITIONS)

    def measure(self, value: Any) -> int:
        if not isinstance(value, Table):
            return int(value.size)
        return int(value.to_arrow().num_rows) if self._is_columnar else sum(1 for _ in value.collect())

    def close(self) -> None:
        self._fed.destroy()


if __name__ == "__main__":
    main(Fedbus)
