"""Sums over real brokers, between processes that are really killed, and under asyncio."""

import asyncio
import os
import signal
from contextlib import AsyncExitStack, suppress

import numpy as np
import pytest

import federation
from federation import ConfigError, PeerLostError
from federation.sums.messages import Delivery
from federation.sums.site import Site
from tests.deployments import SHARED, on
from tests.jobs import ARBITER, HOST, HOST2, HOST3, in_background
from tests.testbed.servers import wait_until
from tests.transfer.test_asyncio import repeated

SITES = [HOST, HOST2, HOST3]
WEIGHTS = {HOST: 100, HOST2: 250, HOST3: 50}


def update_of(site):
    return np.random.default_rng(WEIGHTS[str(site)]).standard_normal(1 << 20, np.float32)


def assert_is_mean_of(result, sites):
    exact = np.average([update_of(site).astype(float) for site in sites], axis=0, weights=list(map(WEIGHTS.get, sites)))
    assert list(map(str, result.parties)) == sites
    assert np.abs(result.mean - exact).max() < 3e-7


def contribute(fed, **options):
    return fed.contribute(update_of(fed.party), "update", 0, ARBITER, weight=WEIGHTS[str(fed.party)], **options)


def die_before_uploading():
    answer = Site.answer

    def dying(site, request):
        if isinstance(request, Delivery) and request.phase == "values":
            os.kill(os.getpid(), signal.SIGKILL)
        return answer(site, request)

    Site.answer = dying


@pytest.fixture(autouse=True)
def four(job):
    job.shared["parties"] = [ARBITER, *SITES]


@on(*SHARED)
@pytest.mark.parametrize("masked", [True, False])
def test_a_site_uploads_four_bytes_a_weight(job, masked):
    arbiter, *sites = map(job.connect, [ARBITER, *SITES])
    calls = [in_background(contribute, site, masked=masked) for site in sites]
    assert_is_mean_of(arbiter.aggregate("update", 0, SITES, masked=masked), SITES)
    assert [call.result(60) for call in calls] == [True] * 3
    assert all(site.stats()[arbiter.party].bytes_sent < 1.05 * (4 << 20) for site in sites)


@on("local", "rabbitmq")
def test_a_killed_sites_masks_are_removed(job):
    players = [job.spawn(contribute, site) for site in SITES[:2]]
    job.spawn(contribute, HOST3, prepare=die_before_uploading)
    arbiter = job.connect(ARBITER)
    wait_until(lambda: len(job.status(ARBITER).unfetched) == 3, "all the sites to contribute")
    assert_is_mean_of(arbiter.aggregate("update", 0, SITES, at_least=2, grace=0), SITES[:2])
    assert [player.result() for player in players] == [True, True]


@on("rabbitmq")
def test_without_keys_a_network_gets_no_masked_sum(job):
    job.is_sealed = False
    arbiter, site = job.connect(ARBITER), job.connect(HOST)
    with pytest.raises(ConfigError, match="could pose as the other sites.*masked=False.*fedbus keygen"):
        contribute(site)
    call = in_background(contribute, site, masked=False)
    assert_is_mean_of(arbiter.aggregate("update", 0, HOST, masked=False), [HOST])
    assert call.result(60)


@on("local")
@pytest.mark.parametrize("masked", [True, False])
@pytest.mark.parametrize("cancelled", ["nobody", "the arbiter", "a site"])
def test_asyncio_sums_in_one_loop_and_a_cancelled_call_can_be_repeated(job, masked, cancelled):
    async def until_counted(site):
        while not await contribute(site, masked=masked):
            pass
        return True

    async def until_summed(arbiter):
        while True:
            with suppress(PeerLostError):  # One call lets a site spoil only a few attempts.
                return await arbiter.aggregate("update", 0, SITES, masked=masked)

    async def main():
        async with AsyncExitStack() as stack:
            opening = (federation.connect_async(job.config(party)) for party in [ARBITER, *SITES])
            arbiter, *sites = [await stack.enter_async_context(each) for each in opening]
            calls = [lambda site=site: until_counted(site) for site in sites]
            calls.append(lambda: until_summed(arbiter))
            if cancelled != "nobody":
                call = calls[place := -1 if cancelled == "the arbiter" else 0]
                calls[place] = lambda: first_of(repeated(call, seed=0))
            return await asyncio.gather(*(call() for call in calls))

    *counted, result = asyncio.run(main())
    assert counted == [True] * 3
    assert_is_mean_of(result, SITES)


async def first_of(awaitable):
    return (await awaitable)[0]
