"""A session whose parties run in this process or in their own."""

import multiprocessing
import secrets
import traceback
from concurrent.futures import Future
from threading import Thread

import federation
from federation.audit.log import log_path
from federation.config import load_config
from federation.config.key_file import create_key_file, read_key_file
from federation.protocol.rows import Received, StoredSlice
from federation.runtime.status import read_status
from federation.runtime.system import System
from federation.staging.area import look_at
from tests.testbed.servers import START_SECONDS, wait_until

GUEST, HOST, HOST2, HOST3, ARBITER = "guest:9999", "host:10000", "host:10001", "host:10002", "arbiter:10000"
KIB, MIB = 1 << 10, 1 << 20

processes = multiprocessing.get_context("forkserver")
processes.set_forkserver_preload(["federation.connection", "pytest"])


class Job:
    def __init__(self, deployment, folder):
        self.deployment, self.folder = deployment, folder
        self.session = f"t{secrets.token_hex(6)}"
        self.shared = {"parties": [GUEST, HOST], "timeouts": {"join": 90, "peer": 90, "broker": 90}}
        """Settings that every party gets."""
        self.is_sealed = True
        self._connections, self._players = [], []

    def config(self, party, **overrides):
        broker = self.deployment.broker_for(party.partition(":")[2]) | overrides.pop("broker", {})
        timeouts = self.shared["timeouts"] | overrides.pop("timeouts", {})
        own = {"session": self.session, "party": party, "state_dir": self.folder / "state", "broker": broker}
        config = own | self.shared | {"timeouts": timeouts}
        if self.is_sealed:
            config["parties"] = [self.member(each) for each in config["parties"]]
            config["private_key"] = str(self.key_file(party))
        else:
            config["unsealed"] = True
        return config | overrides

    def allow_for_a_broker_start(self):
        """On a busy machine, a Pulsar that has to be started twice is away for well over a minute."""
        self.shared["timeouts"] = dict.fromkeys(self.shared["timeouts"], START_SECONDS)

    def key_file(self, owner):
        if not (file := self.folder / f"{owner}.key").exists():
            create_key_file(file)
        return file

    def member(self, party, key_owner=None):
        role, _, party_id = party.partition(":")
        key = read_key_file(self.key_file(key_owner or party)).public
        member = {"role": role, "id": party_id, "public_key": str(key)}
        if key_owner is None:
            self.deployment.admit(member)
        return member

    def connect(self, party, engine=None, disk=None, **overrides):
        self._connections.append(_connect(self.config(party, **overrides), engine, disk))
        return self._connections[-1]

    def spawn(self, play, party, *arguments, prepare=None, disk=None, **overrides):
        """In a new process, runs `prepare()`, then `play(fed, *arguments)` inside a `with` block."""
        self._players.append(Player(play, self.config(party, **overrides), arguments, prepare, disk))
        return self._players[-1]

    def staged_bytes(self, party, side):
        """In a party's `in` or `out` folder, with the small values in its journal, while it is at work."""
        role, _, party_id = party.partition(":")
        total = 0
        for folder in self.folder.glob(f"*/staging/*-{role}-{party_id}-*"):
            total += inline_bytes(look_at(folder) or [], side)
        for file in self.folder.glob(f"*/staging/*-{role}-{party_id}-*/{side}/*"):
            try:
                total += sum(each.stat().st_size for each in (file.iterdir() if file.is_dir() else [file]))
            except FileNotFoundError:
                continue
        return total

    def log_of(self, party):
        return log_path(load_config(self.config(party)))

    def status(self, party):
        return read_status(load_config(self.config(party)))

    def wait_until_online(self, party, *peers):
        """Until each peer has answered the party's ping."""

        def are_online():
            return set(peers) <= {each.party for each in self.status(party).peers if each.state == "online"}

        wait_until(are_online, f"{party} to hear from its peers")

    def end(self):
        for player in self._players:
            player.kill()
        for ended in [in_background(fed.abort, "the test is over") for fed in self._connections]:
            ended.result(60)


def inline_bytes(rows, side):
    """Of the small values that a journal holds for the `in` or the `out` side."""
    received = sum(row.extent for row in rows if side == "in" and isinstance(row, Received) and row.is_inline)
    return received + sum(
        row.length for row in rows if side == "out" and isinstance(row, StoredSlice) and row.is_inline
    )


class Player:
    def __init__(self, play, config, arguments, prepare, disk):
        self._arguments = arguments  # An event that is collected here is gone for the child too.
        self._outcome, outcome = processes.Pipe(duplex=False)
        self.process = processes.Process(target=_play, args=(play, config, arguments, prepare, disk, outcome))
        self.process.start()
        outcome.close()

    def result(self, timeout=200):
        assert self._outcome.poll(timeout), "the party did not finish"
        value, error = self._outcome.recv()
        self.process.join(30)
        assert self.process.exitcode == 0
        if error:
            raise error
        return value

    def kill(self):
        self.process.kill()
        self.process.join()


def _connect(config, engine, disk):
    if disk is None:
        return federation.connect(config, engine=engine)
    return federation.Federation(load_config(config), engine, System(disk))


def _play(play, config, arguments, prepare, disk, outcome):
    try:
        if prepare:
            prepare()
        with _connect(config, None, disk) as fed:
            value = play(fed, *arguments)
    except BaseException as error:
        error.add_note(traceback.format_exc())
        outcome.send((None, error))
    else:
        outcome.send((value, None))


class Workers:
    """Stands for a cluster's executors. `run` decides how, and how often, each task is run."""

    parallelism = 2

    def __init__(self, run=lambda function, task: function(task)):
        self._run = run

    def map(self, function, tasks):
        return [self._run(function, task) for task in tasks]


def in_background(function, *arguments, **options):
    future = Future()

    def run():
        try:
            future.set_result(function(*arguments, **options))
        except BaseException as error:
            future.set_exception(error)

    Thread(target=run, daemon=True).start()
    return future


def noise(size, seed=0):
    """An array of `size` bytes that does not compress."""
    import numpy as np

    return np.random.default_rng(seed).integers(0, 1 << 64, size // 8, dtype=np.uint64)
