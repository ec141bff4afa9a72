"""A peer is slow, gone or has given up, and every wait ends with the right word."""

import os
import signal
import subprocess
import sys
import threading
import time

import pytest

import federation
from federation import ConfigError, FederationError, PeerAbortedError, TransferTimeoutError
from federation.config import load_config
from federation.runtime.status import read_status
from tests.deployments import NETWORKED, SHARED, on
from tests.faults import paused
from tests.jobs import GUEST, HOST, MIB, in_background, noise, processes
from tests.testbed.servers import wait_until


def shift_clocks():
    for name, hour in [("time", 3600), ("time_ns", 3600 * 10**9), ("monotonic", 3600)]:
        setattr(time, name, lambda clock=getattr(time, name), hour=hour: clock() + hour)  # noqa: B008


def compute_then_answer(fed):
    fed.get("begin", 0, GUEST)
    fed.remote(None, "ready", 0, GUEST)
    busy_until = time.perf_counter() + 5
    while time.perf_counter() < busy_until:
        sum(range(10_000))
    fed.remote("done", "answer", 0, GUEST)


@on(*NETWORKED)  # Their clients have heartbeats to keep up.
def test_a_peer_that_computes_for_long_with_its_clock_an_hour_off_is_waited_for(job, caplog):
    guest, host = job.connect(GUEST, timeouts={"peer": 3}), job.spawn(compute_then_answer, HOST, prepare=shift_clocks)
    guest.remote(None, "begin", 0, HOST)
    wait_until(lambda: job.staged_bytes(GUEST, "in"), "the host to begin", 120)
    assert guest.get("answer", 0, HOST) == ["done"]
    host.result()
    assert f"waiting for a value; {HOST} is online, has sent, unfetched: ('ready', '0')" in caplog.text


def fail_when_told(fed, told):
    fed.remote(None, "ready", 0, GUEST)
    told.wait()
    raise ValueError("patient 1234 has no label")


def test_an_exception_aborts_the_peers_waits_with_its_type_only(job):
    told, guest = processes.Event(), job.connect(GUEST, window="2MiB")
    host = job.spawn(fail_when_told, HOST, told, staging={"limit": "30MiB"})
    guest.get("ready", 0, HOST)
    guest.remote(noise(20 * MIB), "filler", 0, HOST)
    waits = [in_background(guest.get, "answer", 0, HOST), in_background(guest.remote, noise(20 * MIB), "big", 0, HOST)]
    told.set()
    for wait in waits:
        with pytest.raises(PeerAbortedError, match=f"aborted: ValueError .peer {HOST}"):
            wait.result(60)
    with pytest.raises(ValueError, match="patient"):
        host.result()


def test_an_abort_waits_for_a_peer_that_has_yet_to_start_and_a_restart_clears_it(job):
    job.connect(HOST).abort("out of memory")
    guest = job.connect(GUEST)
    with pytest.raises(PeerAbortedError, match="out of memory"):
        guest.get("answer", 0, HOST)
    host = job.connect(HOST)
    host.remote(None, "back", 0, GUEST)
    host.flush(120)
    with pytest.raises(TransferTimeoutError):
        guest.get("answer", 0, HOST, timeout=1.5)


@on(*SHARED)
def test_a_second_connection_as_the_same_party_is_refused_and_does_no_harm(job):
    guest, host = job.connect(GUEST), job.connect(HOST)
    for state_dir in ("state", "elsewhere"):
        with pytest.raises(ConfigError, match=f"{GUEST} is already connected"):
            job.spawn(print, GUEST, state_dir=job.folder / state_dir).result()
    host.remote(1, "value", 0, GUEST)
    assert guest.get("value", 0, HOST) == [1]


def use_after_fork(fed):
    if (child := os.fork()) == 0:
        try:
            fed.remote("from the child", "value", 0, GUEST)
        except FederationError as error:
            fed.close()
            os._exit(7 if "fork" in str(error) else 1)
        os._exit(0)
    status = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
    fed.remote("from the parent", "value", 0, GUEST)
    return status


@on(*SHARED)
def test_a_forked_child_is_refused_and_the_parent_goes_on(job):
    assert job.spawn(use_after_fork, HOST).result() == 7
    assert job.connect(GUEST).get("value", 0, HOST) == ["from the parent"]


def interrupt(fed, config, call, flushed, peer_is_paused):
    def once_waiting():
        wait_until(
            lambda: any(each.name != "ready" and HOST in each.peers for each in read_status(load_config(config)).waits),
            "the wait to begin",
        )
        os.kill(os.getpid(), signal.SIGINT)

    fed.get("ready", 0, HOST)
    fed.remote(None, "ready", 0, HOST)
    fed.flush()
    flushed.set()
    peer_is_paused.wait()
    fed.remote(None, "unacknowledged", 0, HOST)
    signal.signal(signal.SIGINT, signal.default_int_handler)
    threading.Thread(target=once_waiting).start()
    calls = {"get": lambda: fed.get("never", 0, HOST), "remote": lambda: fed.remote(noise(3 * MIB), "big", 0, HOST)}
    (calls.get(call) or getattr(fed, call))()


@pytest.mark.parametrize("call", ["get", "remote", "flush", "close", "destroy"])
@on(*SHARED)
def test_ctrl_c_ends_any_wait(job, call):
    flushed, peer_is_paused = processes.Event(), processes.Event()
    host = job.spawn(fail_when_told, HOST, processes.Event())
    guest = job.spawn(interrupt, GUEST, job.config(GUEST), call, flushed, peer_is_paused, window="1MiB")
    assert flushed.wait(120)
    with paused(host):
        peer_is_paused.set()
        with pytest.raises(KeyboardInterrupt):
            guest.result(60)


@on(*SHARED)
def test_a_program_that_forgets_to_close_still_delivers_and_exits_cleanly(job):
    config = job.config(GUEST, state_dir=str(job.folder / "state"))
    program = f"import federation; federation.connect({config!r}).remote(bytes(range(256)) * 9999, 'v', 0, {HOST!r})"
    run = subprocess.run([sys.executable, "-c", program], capture_output=True, timeout=120)
    assert (run.returncode, run.stdout) == (0, b"")
    with federation.connect(job.config(HOST)) as host:
        assert host.get("v", 0, GUEST) == [bytes(range(256)) * 9999]
