"""One party of the soak job: `python -m tests.soak.party FOLDER PARTY`. It may be killed at any moment.

Each round, the arbiter sends a value to every host and each host answers. A value follows from its sender and
round, so the receiver can work out the digest that it must have.
"""

import hashlib
import json
import os
import random
import sys
import threading
from pathlib import Path
from typing import Any

import federation
from federation import FederationBase, Party, Table
from tests.testbed.memory import private_mib
from tests.testbed.servers import wait_until

_SIZES = [10] * 12 + [20_000] * 6 + [300_000, 1_500_000]
_SAMPLE_EVERY_ROUNDS = 500


def value_of(sender: Party, round_: int) -> Any:
    chance = random.Random(f"{sender} {round_}")
    data = chance.randbytes(chance.choice(_SIZES))
    if chance.random() < 0.7:
        return data
    return Table.from_pairs([(start, data[start : start + 5000]) for start in range(0, len(data), 5000)])


def digest(value: Any) -> bytes:
    rows = value if isinstance(value, Table) else [(-1, value)]
    return hashlib.sha256(b"".join(b"%d:%b" % row for row in rows)).digest()


def play_round(fed: FederationBase, round_: int, folder: Path) -> bool:
    """Returns whether it was the last."""
    is_arbiter = fed.party.role == "arbiter"
    peers = fed.parties("host" if is_arbiter else "arbiter")
    if is_arbiter:
        # Decided once and written down, so that a restart does not change its mind.
        if (folder / "stop").exists() and not (folder / "last").exists():
            _write(folder / "last", str(round_ + 1))
        fed.remote(value_of(fed.party, round_), "value", round_, peers)
    for peer, value in zip(peers, fed.get("value", round_, peers), strict=True):
        if digest(value) != digest(value_of(peer, round_)):
            sys.exit(f"{fed.party} got a wrong value from {peer} in round {round_}")
    if not is_arbiter:
        fed.remote(value_of(fed.party, round_), "value", round_, peers)
    return (folder / "last").exists() and round_ == int((folder / "last").read_text())


def sample(round_: int, staging: Path) -> str:
    return json.dumps(
        {
            "round": round_,
            "memory MiB": round(private_mib(), 1),
            "descriptors": len(os.listdir("/proc/self/fd")),
            "threads": threading.active_count(),
            "staged files": len([*staging.glob("*/in/*"), *staging.glob("*/out/*")]),
            "journal and archive MiB": round(
                sum(file.stat().st_size for file in [*staging.glob("*/journal"), *staging.glob("*/archive")]) / 2**20, 1
            ),
        }
    )


def main(folder: Path, party: str) -> None:
    checkpoint, state = folder / f"{party}.round", folder / party
    round_ = int(checkpoint.read_text()) if checkpoint.exists() else 0
    is_over = (folder / "last").exists() and round_ > int((folder / "last").read_text())
    with _connect(folder, party, state) as fed:
        while not is_over:
            is_over = play_round(fed, round_, folder)
            _write(checkpoint, str(round_ := round_ + 1))
            if round_ % _SAMPLE_EVERY_ROUNDS == 0:
                fed.flush()  # Receipts come in bursts, so the outbox would hold a varying number of parcels.
                with (folder / f"{party}.samples").open("a") as samples:
                    print(sample(round_, state / "staging"), file=samples)
        fed.destroy()


def _connect(folder: Path, party: str, state: Path) -> FederationBase:
    """As a supervisor would, try again while the broker is down or still counts our last process."""

    def attempt() -> FederationBase | None:
        try:
            own = {"party": party, "private_key": folder / f"{party}.key", "state_dir": state}
            return federation.connect(folder / f"{party}.yaml", resume=True, **own)
        except (federation.BrokerError, federation.ConfigError) as error:
            print(error, flush=True)
            return None

    fed = wait_until(attempt, "the broker", seconds=300, pause=1)
    assert fed is not None
    return fed


def _write(path: Path, text: str) -> None:
    draft = path.with_name(f"{path.name}.draft")
    draft.write_text(text)
    draft.rename(path)


if __name__ == "__main__":
    main(Path(sys.argv[1]), sys.argv[2])
