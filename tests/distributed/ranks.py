"""Ranks in processes of their own. They are forked, so torch is imported only once."""

import multiprocessing
import os
import pickle
import traceback
from pathlib import Path

import torch
import torch.distributed as dist
import yaml

import federation.integrations.torch  # noqa: F401
from federation.config.key_file import create_key_file

processes = multiprocessing.get_context("fork")
torch.set_num_threads(1)  # A pool of threads would not survive the fork.
os.environ["GLOO_SOCKET_IFNAME"] = "lo"
PATIENCE = 150


def join():
    dist.init_process_group("fedbus", init_method="fedbus://")


class Ranks:
    def __init__(self, folder, size, **settings):
        self.folder, self.size, self._started = Path(folder), size, []
        keys = [create_key_file(self.folder / f"{rank}.key").public for rank in range(size)]
        self._shared = {
            "session": "test",
            "parties": [
                {"role": "site", "id": "abcdefgh"[rank], "public_key": str(keys[rank])} for rank in range(size)
            ],
            "broker": {"url": (self.folder / "bus").as_uri()},
            "timeouts": {"join": 120, "peer": 120},
        } | settings
        for rank in range(size):
            self.configure(rank)

    def file(self, rank):
        return self.folder / f"{rank}.yaml"

    def configure(self, rank, **settings):
        own = {"party": f"site:{'abcdefgh'[rank]}", "private_key": f"{rank}.key", "state_dir": f"state-{rank}"}
        self.file(rank).write_text(yaml.safe_dump(self._shared | own | settings))

    def start(self, rank, play, *arguments, backend="fedbus"):
        """Runs `play(rank, *arguments)`. With no backend, that has to make the group."""

        def run():
            os.environ["FEDBUS_CONFIG"] = str(self.file(rank))
            if backend == "fedbus":
                join()
            elif backend:
                os.environ.update(RANK=str(rank), WORLD_SIZE=str(self.size), LOCAL_RANK="0", MASTER_ADDR="127.0.0.1")
                dist.init_process_group(backend, (self.folder / backend).as_uri(), rank=rank, world_size=self.size)
            value = play(rank, *arguments)
            if backend and dist.is_initialized():
                dist.destroy_process_group()
            return value

        self._started.append(Rank(run))
        return self._started[-1]

    def start_all(self, play, *arguments, **options):
        return [self.start(rank, play, *arguments, **options) for rank in range(self.size)]

    def run(self, play, *arguments, **options):
        return [each.result() for each in self.start_all(play, *arguments, **options)]

    def close(self):
        for each in self._started:
            each.kill()


class Rank:
    def __init__(self, run):
        self._outcome, outcome = processes.Pipe(duplex=False)
        self.process = processes.Process(target=_report, args=(run, outcome))
        self.process.start()
        outcome.close()

    def result(self):
        value, error = self._end()
        assert error is None, error[2]
        return value

    def error(self):
        """The name of its class, and its text."""
        _, error = self._end()
        assert error is not None, "it did not raise"
        return f"{error[0]}: {error[1]}"

    def kill(self):
        self.process.kill()
        self.process.join()

    def _end(self):
        assert self._outcome.poll(PATIENCE), "the rank did not end"
        outcome = pickle.loads(self._outcome.recv_bytes())
        self.process.join(PATIENCE)
        assert self.process.exitcode == 0
        return outcome


def _report(run, outcome):
    """With plain pickle, since torch would have `multiprocessing` share the tensors' memory."""
    try:
        outcome.send_bytes(pickle.dumps((run(), None)))
    except BaseException as error:
        outcome.send_bytes(pickle.dumps((None, (type(error).__name__, str(error), traceback.format_exc()))))
        if dist.is_initialized():
            dist.destroy_process_group()
