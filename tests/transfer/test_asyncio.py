"""`connect_async`"""

import asyncio
import functools
import inspect
import itertools
import random
import threading

import pytest

import federation
from federation import ConfigError, PeerAbortedError, Table, TransferTimeoutError
from federation.party import as_party
from mq_backends.local import LocalBackend
from tests.deployments import SHARED, on
from tests.jobs import GUEST, HOST, KIB, MIB, in_background, noise


def with_both(test):
    """Runs `test(guest, host)` on a loop. It may ask for `job` too."""

    def run(job):
        extras = {"job": job} if "job" in inspect.signature(test).parameters else {}

        async def main():
            options = {"window": "1MiB", "max_message_size": "64KiB"}
            async with federation.connect_async(job.config(GUEST, **options)) as guest:
                host = await federation.connect_async(job.config(HOST), **options)
                async with host:
                    await asyncio.wait_for(test(guest, host, **extras), 200)

        asyncio.run(main())

    run.__name__ = test.__name__
    return run


async def repeated(call, seed):
    """Cancels the call at ever later moments, until it gets through. Returns its result and the number of cancels."""
    delays = random.Random(seed)
    for cancels in itertools.count():
        task = asyncio.ensure_future(call())
        await asyncio.sleep(delays.random() * 0.0002 * 1.5**cancels if cancels else 0)
        task.cancel()
        await asyncio.wait([task])
        if not task.cancelled():
            return task.result(), cancels


@on(*SHARED)
@with_both
async def test_every_call(guest, host):
    heard = []
    await guest.remote(noise(3 * MIB), "a", 0, HOST, progress=lambda _: heard.append(threading.current_thread()))
    assert ((await host.get("a", 0, GUEST))[0] == noise(3 * MIB)).all()
    for name in "bcde":
        await guest.remote(name, name, 0, HOST)
    await guest.flush()
    assert await host.gather("b", 0, GUEST) == {as_party(GUEST): "b"}
    assert [each async for each in host.as_completed("c", 0, GUEST)] == [(as_party(GUEST), "c")]
    assert await host.latest("d", GUEST) == ("0", "d")
    await asyncio.gather(guest.barrier(0), host.barrier(0))
    with pytest.raises(TransferTimeoutError):
        await host.get("none", 0, GUEST, timeout=0.05)
    await guest.close()
    assert [each async for each in host.incoming()] == [(as_party(GUEST), "e", "0", "e")]
    assert set(heard) == {threading.current_thread()}
    assert host.stats()[guest.party].bytes_received > 3 * MIB


@on("local")
@with_both
async def test_a_cancelled_fetch_loses_nothing(guest, host):
    arrivals, cancels = host.incoming(), 0
    for tag in range(40):
        size = 200 * KIB if tag % 3 else KIB
        await guest.remote(noise(size, tag), "v", tag, HOST)
        calls = [
            functools.partial(host.get, "v", tag, GUEST),
            functools.partial(host.latest, "v", GUEST),
            arrivals.__anext__,
            host.as_completed("v", tag, GUEST).__anext__,
        ]
        result, count = await repeated(calls[tag % 4], tag)
        assert (result[-1] == noise(size, tag)).all()
        cancels += count
    assert cancels >= 40


@on("local")
@with_both
async def test_a_cancelled_send_can_be_repeated(guest, host):
    for tag in range(12):
        rows = [(key, noise(100 * KIB, key).tobytes()) for key in range(tag * 3)]
        value = Table.from_pairs(iter(rows)) if tag % 2 else rows
        await repeated(functools.partial(guest.remote, value, "v", tag, HOST), tag)
        assert list((await host.get("v", tag, GUEST))[0]) == rows
    await guest.flush()


@on("local")
@with_both
async def test_a_thousand_waits_cost_no_threads(guest, host, job):
    await guest.remote(None, "warm", 0, HOST)
    await host.get("warm", 0, GUEST)
    before = threading.active_count()
    waits = [asyncio.ensure_future(host.get("v", tag, GUEST)) for tag in range(1000)]
    while len(job.status(HOST).waits) < 1000:
        await asyncio.sleep(0.01)
    assert threading.active_count() <= before
    for tag in reversed(range(1000)):
        await guest.remote(tag, "v", tag, HOST)
    assert await asyncio.gather(*waits) == [[tag] for tag in range(1000)]


@on("local")
def test_an_exception_in_the_block_aborts(job):
    async def fail():
        async with federation.connect_async(job.config(GUEST)):
            raise KeyError("private")

    host = job.connect(HOST)
    with pytest.raises(KeyError):
        asyncio.run(fail())
    with pytest.raises(PeerAbortedError, match="aborted: KeyError "):
        host.get("v", 0, GUEST)


@on("local")
@with_both
async def test_sends_of_one_name_count_in_the_order_in_which_they_began(guest, host):
    for name in map(str, range(20)):
        await asyncio.gather(*(guest.remote(tag, name, tag, HOST, supersede=True) for tag in range(3)))
        await guest.flush()
        assert await host.latest(name, GUEST) == ("2", 2)


@on("local")
@with_both
async def test_a_progress_callback_may_start_the_close(guest, host):
    closings = []
    await guest.remote(1, "v", 0, HOST, progress=lambda _: closings.append(asyncio.ensure_future(guest.close())))
    await closings[0]
    assert await host.get("v", 0, GUEST) == [1]
    with pytest.raises(ConfigError, match="plain function"):
        await host.flush(progress=asyncio.sleep)


@on("local")
@pytest.mark.parametrize("ending", ["destroy", "close"])
def test_a_cancel_ends_the_wait_for_an_absent_peer_and_loses_nothing(job, ending):
    sent = asyncio.Event()

    async def send():
        config = job.config(GUEST, window="1MiB", timeouts={"join": 3600, "peer": 3600})
        async with federation.connect_async(config) as fed:
            await fed.remote(noise(3 * MIB), "v", 0, [GUEST, HOST])
            sent.set()
            if ending == "destroy":
                await fed.destroy()

    async def main():
        task = asyncio.ensure_future(send())
        while not (task.done() or (sent.is_set() and any("receipt" in each.what for each in job.status(GUEST).waits))):
            await asyncio.sleep(0.01)
        task.cancel()
        await task

    assert isinstance(in_background(asyncio.run, main()).exception(120), asyncio.CancelledError)
    job.connect(GUEST)
    assert (job.connect(HOST).get("v", 0, GUEST)[0] == noise(3 * MIB)).all()


@on("local")
def test_a_call_that_asks_the_broker_why_it_timed_out_holds_up_no_other(job, monkeypatch):
    is_asked, may_answer = threading.Event(), threading.Event()

    def diagnose(backend, topic):
        is_asked.set()
        assert may_answer.wait(100)
        return "its link is down"

    async def main():
        async with federation.connect_async(job.config(HOST)) as host:
            late = asyncio.create_task(host.get("never", 0, GUEST, timeout=0))
            await asyncio.to_thread(is_asked.wait)
            assert await host.get("value", 0, GUEST) == [1]
            may_answer.set()
            with pytest.raises(TransferTimeoutError, match="its link is down"):
                await late

    monkeypatch.setattr(LocalBackend, "diagnose", diagnose)
    monkeypatch.setattr("federation.runtime.calls._DIAGNOSIS_SECONDS", 100)
    job.connect(GUEST).remote(1, "value", 0, HOST)
    asyncio.run(main())
