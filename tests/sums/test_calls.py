"""`contribute` and `aggregate`, while nobody is lost."""

import numpy as np
import pytest

from federation import (
    ConfigError,
    DuplicateTransferError,
    LimitError,
    PeerAbortedError,
    PeerLostError,
    PolicyError,
    TransferTimeoutError,
)
from federation.audit.reconciliation import reconcile
from federation.audit.report.incidents import find_incidents
from federation.audit.verification import verify
from federation.party import as_party
from federation.protocol.rows import Newest, Received, ReceiveState, Standing
from tests.consortium.test_keys import rotate
from tests.jobs import KIB, MIB
from tests.protocol.pair import in_background, sleep
from tests.rounds import LINE, MODEL, measure_line, uploaded
from tests.sums.helpers import ARBITER, SITES, Consortium, assert_is_mean_of, names, value_of
from tests.wire.test_patches import trained

both_ways = pytest.mark.parametrize("masked", [True, False], ids=["masked", "plain"])
A, B, C, D = SITES[:4]


def sums_in_log(job, party):
    return [each for each in verify(job.log_of(party)).entries if each.kind == "sum"]


def now(job):
    return job.process_of(ARBITER).scheduler.now


@both_ways
@pytest.mark.parametrize("joins", [False, True])
def test_the_weighted_mean_and_sum_come_out_round_after_round(job, masked, joins):
    them = Consortium(job, joins=joins)
    for tag in range(3):
        calls = [
            them.contribute(x, [np.float32([n, tag]), n], tag, weight=n, masked=masked)
            for n, x in enumerate(them.sites, 1)
        ]
        result = them.aggregate(tag, [C, A, B], masked=masked)
        np.testing.assert_allclose(result.mean[0], [14 / 6, tag], rtol=1e-7)
        np.testing.assert_allclose(result.sum[0], [14, 6 * tag], rtol=1e-7)
        assert (result.mean[1], result.sum[1], result.weight, names(result.parties)) == (14 / 6, 14, 6, [C, A, B])
        assert [call.result() for call in calls] == [True] * 3


@both_ways
def test_the_arbiter_may_contribute(job, masked):
    them, own = Consortium(job, 2), value_of(ARBITER)
    them.contribute_all(masked=masked)
    assert them.arbiter.contribute(own, "update", 0, ARBITER, masked=masked)
    own["w"][:] = 1e9
    result = them.aggregate(parties=[A, ARBITER, B], masked=masked)
    assert names(result.parties) == [A, ARBITER, B]
    assert_is_mean_of(result, list(map(value_of, result.parties)))


def test_the_arbiter_may_contribute_from_another_thread_but_must_not_forget(job):
    them = Consortium(job, 2)
    them.contribute_all()
    summing = in_background(them.aggregate, parties=[ARBITER, A, B])
    sleep(5)
    them.arbiter.contribute(value_of(ARBITER), "update", 0, ARBITER)
    assert summing.result().weight == 3
    with pytest.raises(ConfigError, match="must call contribute before aggregate"):
        them.aggregate(1, [ARBITER, A, B])


def test_the_arbiters_own_value_is_not_dropped_unseen(job):
    (them := Consortium(job, 2)).arbiter.contribute(value_of(ARBITER), "update", 0, ARBITER)
    with pytest.raises(ConfigError, match="list arbiter:0 among its parties"):
        them.aggregate()


def test_a_sum_that_fails_early_blames_no_site_for_a_difference_between_two(job):
    them = Consortium(job)
    them.contribute(A, {"w": 1}), them.contribute(B)
    with pytest.raises(ConfigError, match="site:2, site:1: the sites' values differ"):
        them.aggregate()


def test_the_arbiter_does_not_count_towards_min_parties(job):
    them = Consortium(job, 1)
    call = them.contribute(A)
    them.arbiter.contribute(value_of(ARBITER), "update", 0, ARBITER)
    with pytest.raises(PolicyError, match="site:1: its aggregation.min_parties asks for 2 sites besides the arbiter"):
        them.aggregate(parties=[ARBITER, A])
    assert call.result() is False


def test_a_site_that_wants_a_larger_group_is_left_out(job, caplog):
    them = Consortium(job)
    them.restart(C, aggregation={"min_parties": 4})
    calls = them.contribute_all()
    assert_is_mean_of(them.aggregate(at_least=2), [value_of(A), value_of(B)])
    assert [call.result() for call in calls.values()] == [True, True, False]
    assert "this site was not counted: its aggregation.min_parties asks for 4" in caplog.text


def test_a_site_may_choose_to_be_summed_alone(job):
    them = Consortium(job, 1, aggregation={"min_parties": 1})
    them.contribute(A)
    assert_is_mean_of(them.aggregate(), [value_of(A)])


@both_ways
@pytest.mark.parametrize("odd", [A, C])
def test_a_value_of_another_shape_is_left_out_and_named_to_both_sides(job, masked, odd, caplog):
    them = Consortium(job)
    call = them.contribute(odd, value_of(odd) | {"w": np.zeros(49, "f4")}, masked=masked)
    sleep(1)
    for site in (others := [each for each in them.sites if each != odd]):
        them.contribute(site, masked=masked)
    assert_is_mean_of(them.aggregate(at_least=2, masked=masked), list(map(value_of, others)))
    assert call.result() is False
    assert (
        f"goes on without a party: its value has other keys, shapes or dtypes than the sum [peer {odd}" in caplog.text
    )
    assert "['w'] is float32 of shape (49,) here, and float32 of shape (50,) in the sum" in caplog.text


def test_keys_that_only_one_site_has_do_not_leave_it(job, caplog):
    job.is_sealed = False
    them = Consortium(job, compress=False)
    calls = [them.contribute(A), them.contribute(B)]
    sleep(1)
    calls.append(them.contribute(C, {"a rare disease": 1}))
    with pytest.raises(ConfigError, match="site:3: its value has other keys"):
        them.aggregate()
    assert [call.result() for call in calls] == [False] * 3
    assert "the sum has failed with ConfigError, and its value has other keys" in caplog.text
    assert not any(b"a rare disease" in each.content for each in job.volumes[ARBITER].files.values())


@pytest.mark.parametrize("masked", [True, False])
def test_both_sides_must_agree_on_masking(job, masked):
    them = Consortium(job, 2)
    them.contribute_all(masked=masked)
    with pytest.raises(ConfigError, match=f"it has masked={masked}, and the arbiter has masked={not masked}"):
        them.aggregate(masked=not masked)


@both_ways
def test_a_site_with_nan_raises_and_holds_nobody_up(job, masked):
    them = Consortium(job)
    calls = [them.contribute(x, {"w": np.nan} if x == C else None, masked=masked) for x in them.sites]
    began = now(job)
    assert_is_mean_of(them.aggregate(at_least=2, masked=masked), [value_of(A), value_of(B)])
    assert now(job) - began < 5
    assert isinstance(error := calls[2].result(), ConfigError)
    assert (error.name, error.tag, error.peer) == ("update", "0", as_party(ARBITER))


@both_ways
@pytest.mark.parametrize("mistake", [{"weight": 0}, {"timeout": 1}], ids=str)
def test_a_contribution_that_raised_can_be_repeated(job, masked, mistake):
    them = Consortium(job)
    assert isinstance(them.contribute(C, masked=masked, **mistake).result(), ConfigError | TransferTimeoutError)
    calls = them.contribute_all(masked=masked)
    assert names(them.aggregate(at_least=2, masked=masked).parties) == them.sites
    assert [call.result() for call in calls.values()] == [True] * 3


@both_ways
def test_an_aggregate_that_timed_out_can_be_repeated(job, masked):
    them = Consortium(job)
    calls = [them.contribute(A, masked=masked), them.contribute(B, masked=masked)]
    for _ in range(3):
        with pytest.raises(TransferTimeoutError, match="site:3: timed out") as caught:
            them.aggregate(timeout=5, masked=masked)
    assert (caught.value.name, caught.value.tag, caught.value.peer) == ("update", "0", as_party(C))
    calls.append(them.contribute(C, masked=masked))
    assert_is_mean_of(them.aggregate(masked=masked), list(map(value_of, them.sites)))
    assert [call.result() for call in calls] == [True] * 3


def test_the_sites_go_on_when_the_arbiter_gives_a_sum_up_and_it_does_not_wait_for_them_again(job):
    them = Consortium(job)
    calls = [them.contribute(A), them.contribute(B)]
    with pytest.raises(TransferTimeoutError):
        them.aggregate(timeout=5)
    assert [call.result(10) for call in [*calls, them.contribute(C)]] == [False] * 3
    for _ in range(2):
        with pytest.raises(PeerLostError, match="has gone on without this sum"):
            them.aggregate(at_least=2)
    them.contribute_all(tag=1)
    assert them.aggregate(1).weight == 3


@both_ways
@pytest.mark.parametrize("limit", [{"grace": 7}, {"timeout": 7}], ids=str)
def test_a_straggler_is_left_behind_and_told_so(job, masked, limit):
    them = Consortium(job)
    them.contribute(A, masked=masked), them.contribute(B, masked=masked)
    began = now(job)
    assert names(them.aggregate(at_least=2, masked=masked, **limit).parties) == [A, B]
    assert 7 <= now(job) - began < 8
    assert them.contribute(C, masked=masked).result(1) is False


def test_without_a_grace_it_waits_for_a_site_that_is_alive(job):
    them = Consortium(job)
    them.contribute(A), them.contribute(B)
    summing = them.aggregating(at_least=2)
    sleep(600)
    them.contribute(C)
    assert summing.result().weight == 3


def test_a_site_that_is_not_asked_for_is_told_so(job):
    them = Consortium(job)
    calls = them.contribute_all()
    assert them.aggregate(parties=[A, B]).weight == 2
    assert calls[C].result(1) is False


def test_sums_of_one_name_may_overlap(job):
    them = Consortium(job)
    for tag in 0, 1:
        for site in them.sites:
            them.contribute(site, value_of(site, tag), tag)
    for tag, summing in enumerate([in_background(them.aggregate, tag) for tag in (0, 1)]):
        assert_is_mean_of(summing.result(), [value_of(site, tag) for site in them.sites])


@both_ways
def test_a_name_and_tag_make_one_sum(job, masked):
    them = Consortium(job, 2)
    calls = them.contribute_all(masked=masked)
    sleep(1)
    assert "another thread" in str(them.contribute(A).result())
    them.aggregate(masked=masked)
    calls[A].result()
    for problem in "is over; use a new tag", "an earlier process":
        for _ in range(2):
            assert isinstance(error := them.contribute(A, masked=masked).result(), DuplicateTransferError)
            assert problem in str(error)
            with pytest.raises(DuplicateTransferError, match=problem):
                them.aggregate(masked=masked)
        them.restart(A), them.restart(ARBITER)


def test_an_arbiter_that_aborts_fails_the_sites(job):
    them = Consortium(job, 2)
    call = them.contribute(A)
    with pytest.raises(TransferTimeoutError):
        them.aggregate(timeout=1)
    them.arbiter.abort("too few")
    assert isinstance(call.result(10), PeerAbortedError)


@pytest.mark.parametrize("options", [{"at_least": 0}, {"at_least": 4}, {"grace": -1}, {"grace": "1"}], ids=str)
def test_bad_terms_are_refused(job, options):
    with pytest.raises(ConfigError, match=next(iter(options))):
        Consortium(job).aggregate(**options)


@both_ways
@pytest.mark.parametrize("joins", [False, True])
def test_the_updates_together_may_exceed_staging(job, masked, joins, caplog):
    them = Consortium(job, 8, joins, staging={"limit": 1 * MIB}, max_message_size=64 * KIB, window=128 * KIB)
    for tag in range(2):
        if joins:
            them.arbiter.save(tag)
        for number, site in enumerate(them.sites):
            them.contribute(site, np.random.default_rng(number).random(100_000, "f4"), tag, masked=masked)
        assert abs(them.aggregate(tag, masked=masked).mean.mean() - 0.5) < 0.001
    assert "no room" not in caplog.text


def test_a_value_that_cannot_fit_is_refused_before_it_is_uploaded(job):
    them = Consortium(job, 2, staging={"limit": 100 * KIB})
    calls = them.contribute_all(value=np.ones(100_000, "f4"))
    with pytest.raises(LimitError, match="one masked value takes 400,000 bytes, and staging.limit is 102,400"):
        them.aggregate()
    assert calls[A].result() is False


def test_a_plain_update_travels_as_what_has_changed(job):
    them = Consortium(job, 1)
    job.line(A).upload = LINE
    measure_line(site := them.feds[A], [them.arbiter])
    them.arbiter.remote({"w": MODEL}, "model", 0, A)
    update, before = {"w": trained(site.get("model", 0, ARBITER)[0]["w"])}, uploaded(site)
    them.contribute(A, update, masked=False)
    assert np.array_equal(them.aggregate(masked=False).mean["w"], update["w"])
    assert uploaded(site) - before < 0.65 * MODEL.nbytes


def test_sums_leave_nothing_that_grows_and_nothing_for_incoming(job):
    them, counts = Consortium(job, joins=True), []
    for tag in range(8):
        them.arbiter.save(tag)
        calls = them.contribute_all(tag=tag)
        them.aggregate(tag)
        calls[A].result()
        sleep(2)
        rows = [*job.rows(ARBITER), *job.rows(A)]
        counts.append(sum(isinstance(row, Received | Standing | Newest) for row in rows))
    assert counts[3] == counts[-1]
    assert not [row for row in rows if isinstance(row, Received) and row.state is ReceiveState.READY]
    them.contribute(A, tag="early")
    with pytest.raises(TransferTimeoutError):
        next(them.arbiter.incoming(timeout=5))


@both_ways
def test_both_audit_logs_say_who_was_counted(job, masked):
    them = Consortium(job)
    calls = them.contribute_all(masked=masked)
    them.aggregate(masked=masked)
    them.contribute(A, tag=1, masked=masked), them.contribute(B, tag=1, masked=masked)
    sleep(5)
    logs = [verify(job.log_of(party)) for party in them.feds]
    assert {each.kind for each in find_incidents(logs, [])} == {"not closed"}
    them.aggregate(1, at_least=2, grace=0, masked=masked)
    assert (calls[C].result(), them.contribute(C, tag=1, masked=masked).result()) == (True, False)
    sleep(5)
    for party in ARBITER, A, C:
        first, second = sums_in_log(job, party)
        assert (first.name, first.tag, first.parties, first.masked) == ("update", "0", them.sites, masked)
        assert (second.parties, second.reason) == ([A, B], "it did not answer in time" if party == C else None)
    assert reconcile([verify(job.log_of(party)) for party in them.feds]) == []


def test_a_demand_for_masking_does_not_go_with_sums_of_one(job):
    with pytest.raises(ConfigError, match="aggregation.* a sum of one site hides nothing"):
        Consortium(job, aggregation={"min_parties": 1}, egress=[{"to": "*", "names": "*", "masked": True}])
    with pytest.raises(ConfigError, match="min_parties.* 1 or more"):
        Consortium(job, aggregation={"min_parties": 0})


def test_egress_can_demand_masking(job):
    them = Consortium(job, 2, egress=[{"to": "arbiter", "names": "update", "masked": True, "max_size": "4KiB"}])
    site = them.feds[A]
    for refused in (
        lambda: site.remote(value_of(A), "update", 0, ARBITER),
        lambda: site.contribute(value_of(A), "update", 0, ARBITER, masked=False),
    ):
        with pytest.raises(PolicyError, match="it may leave only within a masked sum"):
            refused()
    with pytest.raises(PolicyError, match="no rule has this peer and name"):
        site.contribute(value_of(A), "other", 0, ARBITER)
    with pytest.raises(PolicyError, match="max_size"):
        site.contribute(np.ones(1000), "update", 0, ARBITER)
    them.contribute_all()
    assert them.aggregate().weight == 2
    assert sum(each.kind == "refusal" for each in verify(job.log_of(A)).entries) == 4


def test_two_sites_that_do_not_list_each_other_cost_the_sum_one_of_them(job):
    them = Consortium(job, 4)
    for site, listed in (A, [A, B, C]), (D, [B, C, D]):
        them.restart(site, parties=list(map(job.member, [ARBITER, *listed])))
    them.contribute_all()
    assert_is_mean_of(result := them.aggregate(at_least=3), list(map(value_of, result.parties)))
    assert names(result.parties) in ([A, B, C], [B, C, D])


def test_a_site_may_have_rotated_its_key_unknown_to_the_others(job):
    job.shared["parties"] = [ARBITER, A, B]
    listed = job.config(A)["parties"]
    rotate(job, A)
    them = Consortium(job, 2, parties=listed)
    them.contribute_all()
    assert them.aggregate().weight == 2


@pytest.mark.parametrize(("ignorant", "counted"), [([A], [B, C, D]), ([A, B, C], [A, B, C])])
def test_a_newcomer_that_some_do_not_list_holds_nothing_up(job, ignorant, counted):
    them = Consortium(job, 4)
    for site in ignorant:
        them.restart(site, parties=list(map(job.member, [ARBITER, A, B, C])))
    them.contribute_all()
    assert_is_mean_of(result := them.aggregate(at_least=3), list(map(value_of, counted)))
    assert names(result.parties) == counted
