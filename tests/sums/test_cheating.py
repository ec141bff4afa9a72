"""An arbiter that wants one site's value. It speaks to real sites through plain `remote` and `get`."""

import itertools
import os

import numpy as np
import pytest
from msgspec.structs import replace

from federation import ConfigError, CorruptDataError, PolicyError
from federation.audit.verification import verify
from federation.config import load_config
from federation.config.key_file import load_keys
from federation.party import as_party
from federation.sums.fixed_point import Bounds, Scale
from federation.sums.masking import Member, threshold_of, view_of
from federation.sums.masks import Vector
from federation.sums.messages import (
    Absent,
    Ask,
    Certificate,
    Delivery,
    Hello,
    Invitation,
    Keys,
    Position,
    Reply,
    Revealed,
    Roster,
    Start,
    Survivors,
    Upload,
    Verdict,
    asks_name,
    decode,
    encode,
    replies_name,
)
from federation.sums.roll import Roll
from federation.sums.site import OwnKeys, Place, Site
from federation.sums.unmasking import Tally
from federation.sums.update import Update
from tests.protocol.pair import sleep
from tests.sums.helpers import ARBITER, SITES, Consortium, assert_is_mean_of, value_of

A, B, C, D, E, F, G = SITES[:7]
UPDATE = Update(value_of(A), 1)
BOUNDS = Bounds([(int.from_bytes(each) * 32).to_bytes(len(each)) for each in Bounds.of(UPDATE).wide], [True], True, 5)


class Cheat(Consortium):
    def __init__(self, job, sites=3, **settings):
        super().__init__(job, sites, joins=True, **settings)
        self.calls, self._attempts, self.numbers = self.contribute_all(), itertools.count(1), {}
        self.place = Place(job.session, self.arbiter.run_id, ARBITER, "update", "0")

    def ask(self, site, request):
        self.arbiter.remote(
            encode(Ask(position := Position(next(self._attempts), 2), request)),
            asks_name("update", "0"),
            position.tag(""),
            site,
        )
        ((head, self.numbers[site]),) = self.arbiter.get(replies_name("update"), position.tag("0"), site)
        return decode(head, Reply)

    def assert_refused(self, site, request, problem):
        assert isinstance(self.ask(site, request), Absent)
        assert self.numbers[site] is None
        assert isinstance(error := self.calls[site].result(), PolicyError)
        assert problem in str(error)
        assert any(problem in (each.reason or "") for each in verify(self.job.log_of(site)).entries)

    def keys(self, sites, phase="values"):
        if phase == "values":  # A site uploads only a value that it has measured.
            self.upload(self.shares(self.keys(sites, "bounds"), "bounds"), "bounds", None)
        return [self.ask(site, Start(phase)) for site in sites]

    def shares(self, roster, phase="values"):
        self.roster = roster
        return {keys.party: self.ask(keys.party, Roster(phase, roster)).sealed for keys in roster}

    def delivery(self, shares, site, phase="values", bounds=BOUNDS):
        return Delivery(phase, {sender: sealed[site] for sender, sealed in shares.items() if sender != site}, bounds)

    def upload(self, shares, phase="values", bounds=BOUNDS):
        replies = {site: self.ask(site, self.delivery(shares, site, phase, bounds)) for site in shares}
        self.uploads, self.sharers = dict(self.numbers), list(shares)
        return replies

    def up_to_uploads(self, sites=None):
        return self.upload(self.shares(self.keys(sites or self.sites)))

    def signatures(self, signers, survivors):
        return {site: self.ask(site, Survivors("values", survivors)).signature for site in signers}

    def unmask(self, helpers, survivors):
        certificate = Certificate("values", survivors, self.signatures(helpers, survivors))
        view = view_of(self.place.context(UPDATE.layout.digest, "values"), self.roster, self.sharers, BOUNDS)
        tally = Tally("values", self.roster, self.sharers, view, survivors)
        total = Vector.zeros((scale := Scale(UPDATE.layout, BOUNDS)).lengths)
        for site in survivors:
            total.add(Vector.received(self.uploads[site], scale.lengths))
        secrets = tally.secrets({site: self.ask(site, certificate) for site in helpers})
        total.apply(tally.last_masks(secrets), lambda: None)
        return scale.decode(total, len(survivors))[0][1].numbers[0]

    def come_back(self, site, how="kill"):
        getattr(self.job, how)(site)
        self.start(site)
        self.calls[site] = self.contribute(site, value_of(site, 1))

    def member(self, name, key_owner, context=None):
        """One that the arbiter runs itself."""
        signer = OwnKeys(lambda: load_keys(load_config(self.job.config(key_owner))), ARBITER)
        context = context or self.place.context(UPDATE.layout.digest, "values")
        return Member(context, name, Hello(b"", True, UPDATE.layout.digest, 2), signer, os.urandom)


def who(*sites):
    return sum(value_of(site)["who"] for site in sites)


def test_this_arbiter_gets_the_sum_when_it_is_honest(job):
    (them := Cheat(job, 4)).up_to_uploads()
    assert them.unmask([A, B, D], [A, B, D]) == who(A, B, D)


def test_nothing_that_the_arbiter_stores_has_a_value_or_a_weight(job):
    them, value = Consortium(job, 2, compress=False, staging={"keep_tags": 99}), np.full(20_000, 7, "i4")
    them.contribute(A, value, weight=123_457), them.contribute(B, -value, weight=3)
    assert (them.aggregate().sum == 7 * 123_454).all()
    stored = b"".join(each.content for each in job.volumes[ARBITER].files.values())
    assert len(stored) > 3 * value.nbytes
    for telling in value[:4], value[:4] * 123_457, np.array([123_457], ">u8"), np.array([123_457], "<u8"):
        assert telling.tobytes() not in stored


def test_it_cannot_ask_for_the_plain_value(job):
    them = Cheat(job)
    assert isinstance(them.ask(A, Invitation(wants_value=True)), Hello)
    assert them.numbers[A] is None


@pytest.mark.parametrize(("min_parties", "group"), [(2, [A]), (3, [A, B])])
def test_it_cannot_make_the_group_small(job, min_parties, group):
    them = Cheat(job, aggregation={"min_parties": min_parties})
    roster = [keys for keys in them.keys(them.sites) if keys.party in group]
    them.assert_refused(A, Roster("values", roster), f"only {len(group)} of the {min_parties} sites")


def test_it_cannot_lower_a_sites_demand_in_what_the_others_see(job):
    them = Cheat(job, aggregation={"min_parties": 3})
    ours, *others = them.keys(them.sites)
    reply = them.ask(A, Roster("values", [ours, *(replace(each, min_parties=1) for each in others)]))
    assert reply.accused == [B, C]


def test_it_cannot_count_a_site_twice(job):
    them = Cheat(job, aggregation={"min_parties": 3})
    ours, other, _ = them.keys(them.sites)
    them.assert_refused(A, Roster("values", [ours, other, other]), "a site or a key twice")


@pytest.mark.parametrize("name", [B, ARBITER, "ghost:1", "no party"])
def test_it_cannot_pose_as_a_site(job, name):
    them = Cheat(job)
    reply = them.ask(A, Roster("values", [them.keys(them.sites)[0], them.member(name, ARBITER).keys]))
    assert reply.accused == [name]


@pytest.mark.parametrize(
    "change", [{"tag": "1"}, {"name": "other"}, {"run": "x"}, {"session": "x"}, {"arbiter": C}, {}], ids=str
)
def test_it_cannot_use_keys_from_another_sum(job, change):
    them = Cheat(job)
    context = them.place._replace(**change).context(UPDATE.layout.digest, "values" if change else "bounds")
    ours = them.keys(them.sites)[0]
    assert them.ask(A, Roster("values", [ours, them.member(B, B, context).keys])).accused == [B]
    assert them.ask(A, Roster("values", [ours, them.member(B, B).keys])).sealed.keys() == {B}


def test_it_cannot_have_a_secret_shared_twice(job):
    them = Cheat(job)
    them.shares(roster := them.keys(them.sites))
    them.assert_refused(A, Roster("values", roster[:2]), "a second roster")


def test_it_cannot_show_the_sites_different_rosters(job):
    them = Cheat(job)
    roster = them.keys(them.sites)
    sealed = them.ask(B, Roster("values", roster)).sealed
    them.ask(A, Roster("values", roster[:2]))
    assert them.ask(A, Delivery("values", {B: sealed[A]}, BOUNDS)).accused == [B]


def test_it_cannot_hand_a_site_its_own_shares_as_anothers(job):
    them = Cheat(job)
    shares = them.shares(them.keys(them.sites))
    assert them.ask(A, Delivery("values", shares[A], BOUNDS)).accused == [B, C]


def test_it_cannot_withhold_shares_so_that_a_site_has_few_masks(job):
    them = Cheat(job, 5)
    shares = them.shares(them.keys(them.sites))
    them.assert_refused(A, Delivery("values", {B: shares[B][A]}, BOUNDS), "the shares of 2 sites, and this sum needs 3")


def test_it_cannot_have_a_site_upload_twice_under_the_same_masks(job):
    them = Cheat(job)
    them.upload(shares := them.shares(them.keys(them.sites)))
    assert isinstance(them.ask(A, them.delivery(shares, A, bounds=BOUNDS.plus(BOUNDS))), Absent)


def test_it_cannot_give_the_others_a_scale_in_which_they_round_to_nothing(job):
    them = Cheat(job)
    shares, coarse = them.shares(them.keys(them.sites)), replace(BOUNDS, wide=[b"\0\1" + bytes(298)])
    for site in them.sites:
        assert isinstance(them.ask(site, them.delivery(shares, site, bounds=BOUNDS if site == A else coarse)), Upload)
    certificate = Certificate("values", them.sites, them.signatures([B, C], them.sites))
    assert isinstance(them.ask(B, certificate), Revealed)
    them.assert_refused(A, certificate, "fewer than 2 sites have signed")


def test_masks_do_not_cancel_between_sites_that_were_given_different_scales(job):
    them = Cheat(job)
    shares = them.shares(them.keys(them.sites))
    for site in them.sites:
        them.ask(site, them.delivery(shares, site, bounds=BOUNDS.plus(BOUNDS) if site == A else BOUNDS))
    them.uploads, them.sharers = dict(them.numbers), them.sites
    with pytest.raises(CorruptDataError, match="do not cancel"):
        them.unmask([B, C], them.sites)


def test_it_cannot_make_a_value_overflow(job):
    them = Cheat(job)
    shares = them.shares(them.keys(them.sites))
    them.assert_refused(A, them.delivery(shares, A, bounds=replace(BOUNDS, wide=[b"\1"])), "bounds are too small")


@pytest.mark.parametrize("survivors", [[A, B], [A, B, B], [B, C, D], [A, B, "ghost:1"]], ids=str)
def test_it_cannot_call_most_sites_lost(job, survivors):
    (them := Cheat(job, 5)).up_to_uploads()
    them.assert_refused(A, Survivors("values", survivors), "survivors")


@pytest.mark.parametrize("how", [None, "kill", "cut_power"])
def test_a_site_never_gives_both_kinds_of_share(job, how):
    (them := Cheat(job)).up_to_uploads()
    assert them.unmask([B, C], them.sites) == who(A, B, C)
    for site in [B, C] if how else ():
        them.come_back(site, how)
    them.assert_refused(B, Survivors("values", [B, C]), "both kinds of share")
    them.assert_refused(C, Certificate("values", [B, C], {}), "both kinds of share")


def test_it_cannot_tell_one_half_that_a_site_is_lost_and_the_other_that_it_is_not(job):
    (them := Cheat(job, 5)).up_to_uploads()
    with_it, without = them.signatures([A, B, C], them.sites), them.signatures([D, E], [B, C, D, E])
    assert isinstance(them.ask(B, Certificate("values", them.sites, with_it)), Revealed)
    them.assert_refused(D, Certificate("values", [B, C, D, E], with_it | without), "fewer than 3 sites have signed")


@pytest.mark.parametrize("how", [None, "kill", "cut_power"])
def test_it_cannot_get_a_second_sum_to_subtract(job, how):
    (them := Cheat(job)).up_to_uploads()
    them.unmask([B, C], them.sites)
    for site, phase in itertools.product([B, C], ["bounds", "values"]):
        if how:
            them.come_back(site, how)
        assert "helped to unmask" in them.ask(site, Start(phase)).reason


@pytest.mark.parametrize("how", [None, "kill", "cut_power"])
def test_nor_from_sites_that_were_summed_without_their_help(job, how):
    (them := Cheat(job, 5)).up_to_uploads()
    assert them.unmask([A, B, C], them.sites) == who(*them.sites)
    for site in [D, E] if how else ():
        them.come_back(site, how)
    assert all("could still unmask" in each.reason for each in them.up_to_uploads([D, E]).values())


def test_sites_that_upload_again_can_no_longer_unmask_their_first_upload(job):
    (them := Cheat(job, 5)).up_to_uploads()
    certificate = Certificate("values", them.sites, them.signatures(them.sites, them.sites))
    shares = them.shares(them.keys([C, D, E]))
    them.come_back(C, "cut_power")
    assert isinstance(them.ask(D, them.delivery(shares, D)), Upload)
    assert isinstance(them.ask(C, certificate), Absent)
    assert isinstance(them.ask(E, certificate), Absent)


def test_colluders_that_only_pretend_to_give_an_attempt_up_are_allowed_for(job):
    (them := Cheat(job, 7, aggregation={"min_parties": 3})).up_to_uploads()
    assert all("could still unmask" in each.reason for each in them.up_to_uploads([E, F, G]).values())
    assert all(isinstance(each, Upload) for each in them.up_to_uploads([D, E, F, G]).values())


def test_any_two_groups_that_reach_the_threshold_share_an_honest_site():
    for least in range(1, 30):
        for sites in range(least, 60):
            threshold = threshold_of([Keys("", b"", least, b"", b"")] * sites)
            assert least <= threshold <= sites
            assert 2 * threshold - sites > max(0, least - 2) >= 2 * (threshold - 1) - sites


def test_a_site_records_what_it_helped_to_unmask_whatever_the_arbiter_says(job):
    (them := Cheat(job)).up_to_uploads()
    them.unmask([A, B], [A, B])
    them.arbiter.remote(encode(Ask(Position(999, 20), Verdict([B, C]))), asks_name("update", "0"), "end", A)
    assert them.calls[A].result() is False
    records = [(each.kind, each.parties) for each in verify(job.log_of(A)).entries if each.kind in ("reveal", "sum")]
    assert records == [("reveal", [A, B]), ("sum", [B, C])]


@pytest.mark.parametrize(
    ("junk", "error"), [(b"\1junk", CorruptDataError), (7, CorruptDataError), (b"\2", ConfigError)]
)
def test_junk_or_a_newer_version_is_a_typed_error_at_a_site(job, junk, error):
    them = Cheat(job)
    them.arbiter.remote(junk, asks_name("update", "0"), "junk", A)
    assert isinstance(them.calls[A].result(), error)


SPOILT = {
    "keys": ("Keys", lambda reply, numbers: (replace(reply, party=A), numbers)),
    "signed keys": ("Keys", lambda reply, numbers: (replace(reply, signature=bytes(64)), numbers)),
    "shares": ("Shares", lambda reply, numbers: (replace(reply, sealed={}), numbers)),
    "sealed shares": ("Shares", lambda reply, _: (replace(reply, sealed=dict.fromkeys(reply.sealed, b"x")), None)),
    "layout": ("Shares", lambda reply, numbers: (replace(reply, layout=b"x"), numbers)),
    "upload": ("Upload", lambda reply, numbers: (reply, numbers[:2])),
    "signature": ("Signature", lambda reply, numbers: (replace(reply, signature=b""), numbers)),
    "revealed shares": ("Revealed", lambda reply, numbers: (Revealed({}), numbers)),
    "kind": ("Keys", lambda reply, numbers: (Upload(), numbers)),
}


@pytest.mark.parametrize("what", SPOILT)
def test_a_site_that_talks_nonsense_is_left_out(job, monkeypatch, what):
    (kind, spoil), answer = SPOILT[what], Site.answer

    def spoilt(site, request):
        reply, numbers = answer(site, request)
        is_hit = site._me == D and type(reply).__name__ == kind
        return spoil(reply, numbers) if is_hit else (reply, numbers)

    monkeypatch.setattr(Site, "answer", spoilt)
    (them := Consortium(job, 4)).contribute_all()
    sleep(1)
    assert_is_mean_of(result := them.aggregate(at_least=3), list(map(value_of, [A, B, C])))
    assert as_party(D) not in result.parties


def test_sites_that_are_right_to_accuse_stay_however_often_they_must():
    roll = Roll(sites := list(map(as_party, SITES)), {})
    for culprit in sites[:4]:
        roll.begin_attempt()
        for site in sites[4:]:
            roll.on_absent(site, Absent(b"", "it accuses", True, [str(culprit)]))
        assert roll.may_retry(needed=6)
    roll.begin_attempt()
    assert roll.present(sites) == sites[4:]
