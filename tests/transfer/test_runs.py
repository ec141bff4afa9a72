"""Runs on real brokers, in real processes and under asyncio, and connections that nobody holds."""

import asyncio
import gc
import subprocess
import sys
import threading
import tracemalloc

import numpy as np
import pytest

import federation
from federation import ConfigError
from tests.cli.helpers import party_file
from tests.deployments import on
from tests.jobs import GUEST, HOST, MIB, in_background, noise
from tests.testbed.servers import wait_until

ON_SIGTERM, TERMINATE = "import signal; signal.signal(15, lambda *_: ", "signal.raise_signal(15)"


def run_script(job, script, party=GUEST, **environment):
    command = [
        sys.executable,
        "-c",
        f"import federation, os, sys\nfile = sys.argv[1]\n{script}",
        party_file(job, party),
    ]
    return subprocess.run(command, capture_output=True, text=True, timeout=200, env=environment or None)


def test_a_job_runs_again_and_again_in_one_session(job):
    def thrice(party):
        seen = []
        for number in range(3):
            with federation.join(job.config(party)) as fed:
                fed.save(fed.state or number)
                fed.remote((fed.state, noise(2 * MIB, number)), "model", 1, fed.parties())
                ((state, array),) = fed.get("model", 1, fed.parties())
            seen.append((fed.run_id, state, np.array_equal(array, noise(2 * MIB, number))))
        return seen

    job.config(GUEST)
    host, guest = in_background(thrice, HOST), thrice(GUEST)
    assert host.result(200) == guest
    assert ([each[1:] for each in guest], len({each[0] for each in guest})) == ([(n, True) for n in range(3)], 3)
    assert {file.suffix for file in (job.folder / "state").rglob("*") if file.is_file()} == {".tfrecord"}


@on("local")
@pytest.mark.parametrize(
    ("script", "is_finished"),
    [
        ("with federation.join(file) as fed: fed.save(1)", True),
        ("with federation.join(file) as fed: fed.save(1); sys.exit(0)", True),
        ("with federation.join(file) as fed: fed.save(1); sys.exit(1)", False),
        ("with federation.join(file) as fed: fed.save(1); raise KeyboardInterrupt", False),
        ("with federation.join(file) as fed: fed.save(1); os._exit(0)", False),
        (f"{ON_SIGTERM}sys.exit(0))\nwith federation.join(file) as fed: fed.save(1); {TERMINATE}", False),
        (f"{ON_SIGTERM}fed.close()); fed = federation.join(file); fed.save(1); {TERMINATE}", False),
        ("fed = federation.join(file); fed.save(1)", True),
        ("fed = federation.join(file); fed.save(1); sys.exit(1)", False),
        (
            "import threading; threading.Thread(target=lambda: [f := federation.join(file), f.save(1), 1 / 0]).start()",
            False,
        ),
        ("fed = federation.join(file); fed.save(1); 1 / 0", False),
        ("federation.join(file).save(1)", True),
        ("federation.join(file).save(1); 1 / 0", False),
        ("federation.join(file).save(1); federation.join(file).abort('no')", False),
    ],
)
def test_only_a_normal_end_finishes_the_run(job, script, is_finished):
    run_script(job, script)
    with federation.join(job.config(GUEST)) as fed:
        assert fed.state == (None if is_finished else 1)


@on("local")
def test_a_resumed_script_may_repeat_its_set_and_finds_its_own_class_in_the_state(job):
    script = """
class Progress:
    pass
with federation.join(file) as fed:
    print(isinstance(fed.state, Progress))
    fed.save(Progress())
    fed.remote({f"patient {n}" for n in range(50)}, "ids", 1, fed.parties())
    fed.abort("halfway")
"""
    first, second = (run_script(job, script, PYTHONHASHSEED=seed) for seed in "12")
    assert (first.stdout, second.stdout) == ("False\n", "True\n")
    assert [line.split()[:4] for line in second.stderr.splitlines()] == [["going", "on", "with", "run"]]


@on("local")
def test_a_large_state_is_streamed(job):
    model = {"weights": noise(64 * MIB), "strided": noise(64 * MIB)[::2]}
    with federation.join(job.config(GUEST)) as fed:
        tracemalloc.start()
        fed.save(model)
        state, peak = fed.state, tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
    assert peak < 16 * MIB
    assert all(np.array_equal(state[key], model[key]) for key in model)


@on("local")
def test_a_bad_leader_or_variable_is_named(job, monkeypatch):
    with pytest.raises(ConfigError, match="nobody:1 is not among the parties"):
        federation.join(job.config(GUEST), leader="nobody:1")
    monkeypatch.setenv("FEDBUS_FRESH", "perhaps")
    with pytest.raises(ConfigError, match="FEDBUS_FRESH must be 1 or 0"):
        federation.join(job.config(GUEST))


@on("local")
def test_asyncio_joins_saves_and_can_stop_waiting_for_the_leader(job):
    async def play(party):
        async with federation.join_async(job.config(party)) as fed:
            await asyncio.gather(*(fed.save(noise(9 * MIB, number)) for number in range(5)))
            await fed.remote(party, "name", 1, fed.parties(), first_wins=True)
            assert np.array_equal(fed.state, noise(9 * MIB, 4))
            return fed.run_id, await fed.get("name", 1, fed.parties())

    async def main():
        waiting = asyncio.ensure_future(federation.join_async(job.config(HOST)))
        await asyncio.to_thread(wait_until, lambda: job.status(HOST).waits, "the wait for the leader")
        waiting.cancel()
        await asyncio.wait([waiting])
        return await asyncio.gather(play(HOST), play(GUEST))

    (run, guest), (same_run, host) = asyncio.run(main())
    assert (run, guest, host) == (same_run, [GUEST], [HOST])


@on("local")
@pytest.mark.parametrize("is_in_a_cycle", [False, True])
@pytest.mark.parametrize("start", [federation.connect, federation.join])
def test_a_notebooks_cell_can_be_run_again_once_its_connection_is_let_go(job, start, is_in_a_cycle):
    fed = start(job.config(GUEST))
    fed.remote("kept", "note", 1, GUEST)
    fed.itself = fed if is_in_a_cycle else None
    with pytest.raises(ConfigError, match=r"already connected.*in this very process.*del.*close\(\)"):
        start(job.config(GUEST))
    del fed
    with start(job.config(GUEST)) as fed:
        assert fed.get("note", 1, GUEST) == ["kept"]


@on("local")
def test_a_cell_can_be_run_again_while_another_thread_collects_garbage(job, monkeypatch):
    is_collecting, may_end, collect = threading.Event(), threading.Event(), gc.collect

    def linger(phase, _):
        if phase == "stop" and threading.current_thread() is collector:
            is_collecting.set()
            may_end.wait(60)

    def collect_in_vain_at_first():
        collect()
        may_end.set()
        collector.join()

    def collect_once():
        while not is_collecting.is_set():
            collect()

    fed, collector = federation.join(job.config(GUEST)), threading.Thread(target=collect_once)
    fed.itself, run_id = fed, fed.run_id
    gc.callbacks.append(linger)
    collector.start()
    assert is_collecting.wait(60)
    gc.callbacks.remove(linger)
    monkeypatch.setattr(gc, "collect", collect_in_vain_at_first)
    del fed
    with federation.join(job.config(GUEST)) as fed:
        assert fed.run_id == run_id


@on("local")
def test_the_error_that_a_notebook_keeps_does_not_hold_the_connection(job):
    cells = ["fed = federation.join(file)", "fed.save(1)", "fed.get('never', 1, fed.parties(), timeout=0)", "del fed"]
    cells += ["fed = federation.join(file)", "print(fed.state)"]
    ended = run_script(job, f"import code; list(map(code.InteractiveConsole(globals()).push, {cells}))")
    assert (ended.stdout, "timed out" in ended.stderr) == ("1\n", True), ended.stderr


@on("local")
def test_a_connection_that_nobody_refers_to_closes_and_one_that_an_iterator_needs_does_not(job):
    guest = job.connect(GUEST)
    arrivals = federation.connect(job.config(HOST)).as_completed("value", 1, GUEST)
    guest.remote(1, "value", 1, HOST)
    assert [value for _, value in arrivals] == [1]
    assert list(guest.incoming(timeout=60)) == []
