"""Sites and arbiters that vanish, and come back, at each step of a sum."""

import numpy as np
import pytest

from federation import Aggregate, DuplicateTransferError, FederationError, PeerLostError
from tests.protocol.pair import sleep, wait_until
from tests.sums.helpers import (
    ARBITER,
    SITES,
    STEPS,
    Consortium,
    assert_is_mean_of,
    before_sends,
    kill_before,
    names,
    value_of,
)

A, B, C, D, E = SITES[:5]
UPLOAD = STEPS.index("values upload")
each_step = pytest.mark.parametrize("step", range(len(STEPS)), ids=STEPS)


@each_step
def test_the_rest_is_summed_when_two_of_five_vanish(job, monkeypatch, step):
    them = Consortium(job, 5)
    kill_before(job, monkeypatch, {A: step, D: step})
    calls = them.contribute_all()
    result = them.aggregate(at_least=3)
    assert names(result.parties) == (them.sites if step > UPLOAD else [B, C, E])
    assert_is_mean_of(result, list(map(value_of, result.parties)))
    assert [calls[site].result() for site in (B, C, E)] == [True] * 3


@pytest.mark.parametrize("step", range(UPLOAD), ids=STEPS[:UPLOAD])
def test_before_the_uploads_even_most_may_vanish(job, monkeypatch, step):
    them = Consortium(job, 7)
    kill_before(job, monkeypatch, dict.fromkeys(them.sites[2:], step))
    them.contribute_all()
    assert_is_mean_of(them.aggregate(at_least=2), [value_of(A), value_of(B)])


def test_half_may_vanish_as_the_others_upload(job, monkeypatch):
    them = Consortium(job, 4)
    kill_before(job, monkeypatch, {C: UPLOAD, D: UPLOAD})
    them.contribute_all()
    assert_is_mean_of(them.aggregate(at_least=2), [value_of(A), value_of(B)])


def test_after_an_upload_a_lost_majority_must_come_back(job, monkeypatch):
    """For all that the others know, it has helped the arbiter to unmask their uploads."""
    them = Consortium(job, 5, joins=True)
    kill_before(job, monkeypatch, dict.fromkeys([C, D, E], UPLOAD))
    them.contribute_all()
    with pytest.raises(FederationError, match="could still unmask its earlier upload"):
        them.aggregate(at_least=2)
    summing = them.aggregating(at_least=3)
    them.start(C)
    them.contribute(C, value_of(C, 1))
    assert_is_mean_of(summing.result(), [value_of(A), value_of(B), value_of(C, 1)])


def test_ten_sites_vanish_one_after_the_other(job, monkeypatch):
    them = Consortium(job, 10)
    kill_before(job, monkeypatch, dict(zip(them.sites, [0, 2, 3, 5, 7, 8, 10], strict=False)))
    them.contribute_all()
    result = them.aggregate(at_least=3)
    assert names(result.parties)[-3:] == them.sites[-3:]
    assert_is_mean_of(result, list(map(value_of, result.parties)))


def test_too_few_is_a_typed_error_that_names_the_lost(job, monkeypatch):
    them = Consortium(job)
    kill_before(job, monkeypatch, {C: UPLOAD})
    calls = them.contribute_all()
    with pytest.raises(PeerLostError, match="too few sites are left for the sum; site:3: the peer went silent"):
        them.aggregate()
    assert (calls[A].result(), calls[B].result()) == (False, False)


@pytest.mark.parametrize("step", range(STEPS.index("bounds signature"), UPLOAD + 1), ids=STEPS.__getitem__)
def test_a_lost_site_with_huge_values_costs_the_rest_no_precision(job, monkeypatch, step):
    them = Consortium(job)
    kill_before(job, monkeypatch, {C: step})
    them.contribute(A), them.contribute(B), them.contribute(C, {"w": np.full(50, 1e19, "f4"), "who": 8})
    assert_is_mean_of(them.aggregate(at_least=2), [value_of(A), value_of(B)])


def test_a_lost_site_of_the_usual_size_costs_no_second_upload(job, monkeypatch):
    them = Consortium(job, 4)
    kill_before(job, monkeypatch, {D: UPLOAD})
    them.contribute_all(value=(value := np.random.default_rng(0).random(100_000)))
    np.testing.assert_allclose(them.aggregate(at_least=3).mean, value, rtol=0, atol=1e-15)
    assert them.feds[A].stats()[them.arbiter.party].bytes_sent < 1.05 * value.nbytes


def test_a_site_that_stalls_in_the_sum_has_only_the_grace(job, monkeypatch):
    them = Consortium(job)
    before_sends(monkeypatch, lambda party, count: (party, count) == (C, UPLOAD) and job.pause(60))
    calls = them.contribute_all()
    assert_is_mean_of(them.aggregating(at_least=2, grace=10).result(12), [value_of(A), value_of(B)])
    assert calls[C].result() is False


@each_step
@pytest.mark.parametrize("how", ["kill", "cut_power", "replace"])
@pytest.mark.parametrize("training_seconds", [1, 500])
def test_a_restarted_site_with_another_value_counts_once(job, monkeypatch, step, how, training_seconds):
    them = Consortium(job, joins=True)
    killed = kill_before(job, monkeypatch, {C: step}, getattr(job, how))
    calls, summing = them.contribute_all(), them.aggregating()
    wait_until(lambda: killed, "the kill")
    them.start(C)
    sleep(training_seconds)
    calls[C] = them.contribute(C, value_of(C, 1))
    assert_is_mean_of(summing.result(), [value_of(A), value_of(B), value_of(C, int(step <= UPLOAD))])
    assert [call.result() for call in calls.values()] == [True] * 3


@pytest.mark.parametrize("masked", [True, False])
def test_a_site_that_is_restarted_after_the_sum_learns_how_it_ended(job, masked):
    them = Consortium(job, joins=True)
    calls = them.contribute_all(masked=masked)
    them.aggregate(masked=masked)
    calls[A].result(), calls[B].result()
    sleep(2)
    job.replace(B)
    them.restart(A), them.start(B)
    assert [them.contribute(site, value_of(site, 1), masked=masked).result() for site in (A, B)] == [True, True]


@pytest.mark.parametrize("step", range(15))  # Each of two masked sums takes seven sends, and then comes the verdict.
@pytest.mark.parametrize("how", ["kill", "cut_power"])
@pytest.mark.parametrize("with_sites", [False, True], ids=["alone", "with the sites"])
def test_a_restarted_arbiter_finishes_the_sum(job, monkeypatch, step, how, with_sites):
    them = Consortium(job, joins=True)
    killed = kill_before(job, monkeypatch, {ARBITER: step}, getattr(job, how))
    calls, _ = them.contribute_all(), them.aggregating()
    wait_until(lambda: killed, "the kill")
    for site in them.sites if with_sites else ():
        getattr(job, how)(site)
    them.start(ARBITER)
    for site in them.sites if with_sites else ():
        them.start(site)
        calls[site] = them.contribute(site, value_of(site, 1))
    version = int(with_sites and step < 13)  # From then on, the arbiter has stored the uploads' total.
    assert_is_mean_of(them.aggregate(), [value_of(site, version) for site in them.sites])
    assert [call.result() for call in calls.values()] == [True] * 3


@pytest.mark.parametrize("masked", [True, False])
def test_a_resumed_arbiter_gets_the_same_sum_until_it_saves(job, masked):
    them = Consortium(job, joins=True)
    them.contribute(A, masked=masked), them.contribute(B, masked=masked)
    first = them.aggregate(at_least=2, grace=1, masked=masked)
    assert them.contribute(C, masked=masked).result() is False
    job.cut_power(ARBITER)
    them.start(ARBITER)
    assert isinstance(again := them.aggregating(at_least=2, masked=masked).result(1), Aggregate)
    assert (again.parties, again.mean["w"].tobytes()) == (first.parties, first.mean["w"].tobytes())
    them.arbiter.save(1)
    sleep(2)
    assert not job.files(ARBITER, "in")
    them.restart(ARBITER)
    with pytest.raises(DuplicateTransferError, match="no longer kept"):
        them.aggregate(masked=masked)


def test_a_plain_sum_begins_again_with_a_restarted_arbiter(job):
    them = Consortium(job, joins=True)
    calls, _ = [them.contribute(A, masked=False), them.contribute(B, masked=False)], them.aggregating(masked=False)
    sleep(5)
    them.restart(ARBITER)
    calls.append(them.contribute(C, masked=False))
    assert_is_mean_of(them.aggregate(masked=False), list(map(value_of, them.sites)))
    assert [call.result() for call in calls] == [True] * 3


def test_sites_that_come_back_before_a_failed_arbiter_wait_for_it(job):
    them = Consortium(job, 2, joins=True)
    assert isinstance(them.aggregating(timeout=1).result(), TimeoutError)
    sleep(2)
    job.kill(ARBITER)
    them.start(ARBITER)
    calls = them.contribute_all()
    sleep(30)
    assert them.aggregate().weight == 2
    assert calls[A].result() is True


def test_a_site_that_returns_with_another_shape_is_left_out(job, monkeypatch, caplog):
    them = Consortium(job, joins=True)
    killed = kill_before(job, monkeypatch, {C: STEPS.index("bounds keys")})
    them.contribute_all()
    summing = them.aggregating(at_least=2)
    wait_until(lambda: killed, "the kill")
    them.start(C)
    assert them.contribute(C, {"w": 1}).result() is False
    assert_is_mean_of(summing.result(), [value_of(A), value_of(B)])
    assert "['w'] is a number here" in caplog.text
