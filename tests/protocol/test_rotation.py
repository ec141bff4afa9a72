"""Two parties go through the steps of a key rotation in any order, and either may be away."""

import errno
import itertools
import random

import pytest

from federation import ConfigError
from federation.audit.reconciliation import reconcile
from federation.audit.verification import verify
from federation.config.key_file import read_key_file, rotate_key_file
from federation.wire.frames import Lane
from tests.faults import Failing
from tests.jobs import GUEST, HOST, KIB
from tests.protocol.pair import in_background, sleep, wait_until

BOTH = GUEST, HOST
OTHER = {GUEST: HOST, HOST: GUEST}
ADD, OWN, PEER, DELETE = "add", "own", "peer", "delete"
"""A party adds a key; it retires the old one; its peer does; it deletes the old one."""
ORDERS = (ADD, OWN, PEER, DELETE), (ADD, PEER, OWN, DELETE)
STAGES = sorted({order[:done] for order in ORDERS for done in range(5)} - {ORDERS[1][:3], ORDERS[1]})
VALUES = {"small": "text", "large": random.Random(0).randbytes(150 * KIB)}
"""One for each lane."""


def interleavings():
    for orders in itertools.product(ORDERS, repeat=2):
        for places in itertools.combinations(range(8), 4):
            steps = dict(zip(BOTH, map(iter, orders), strict=True))
            yield [(party, next(steps[party])) for party in (BOTH[place in places] for place in range(8))]


def named(steps):
    return "-".join(f"{step[0][0]}.{step[1]}" if isinstance(step, tuple) else step for step in steps) or "nothing"


class Operators:
    """Each has a party file of its own, and reloads after a step if its party runs."""

    def __init__(self, job):
        self.job, self.running, self._tags = job, {}, itertools.count()
        self._listed = {party: [job.member(each) for each in BOTH] for party in BOTH}

    def take(self, party, *steps):
        for step in steps:
            file, actor = self.job.key_file(party), OTHER[party] if step == PEER else party
            if step == ADD:
                rotate_key_file(file)
            elif step == DELETE:
                file.write_text(read_key_file(file).reveal())
            else:
                self._listed[actor][BOTH.index(party)] = self.job.member(party)
            if actor in self.running:
                self.running[actor].reload()

    def connect(self, party, **overrides):
        settings = {"parties": self._listed[party], "max_message_size": 64 * KIB, "session": self.job.session}
        return self.job.connect(party, **settings | overrides)

    def start(self, *parties):
        self.running |= {party: self.connect(party) for party in parties}

    def stop(self, *parties):
        for closing in [in_background(self.running.pop(party).close) for party in parties]:
            closing.result()

    def send(self, sender):
        tag = next(self._tags)
        for name, value in VALUES.items():
            self.running[sender].remote(value, name, tag, OTHER[sender])
        return tag

    def receive(self, sender, tag):
        assert {name: self.running[OTHER[sender]].get(name, tag, sender)[0] for name in VALUES} == VALUES

    def leave_values(self, sender):
        self.start(sender)
        tag = self.send(sender)
        self.stop(sender)
        return tag

    def talk(self):
        for sender in BOTH:
            self.receive(sender, self.send(sender))
        for fed in self.running.values():
            fed.flush()

    def records(self, party, kind):
        return [entry for entry in verify(self.job.log_of(party)).entries if entry.kind == kind]

    def assert_nothing_dropped(self):
        assert [entry.reason for party in BOTH for entry in self.records(party, "refusal")] == []

    def assert_logs_agree(self):
        assert reconcile([verify(self.job.log_of(party)) for party in BOTH]) == []


@pytest.fixture
def operators(job):
    return Operators(job)


@pytest.fixture(params=itertools.product(STAGES, repeat=2), ids=lambda pair: "+".join(map(named, pair)))
def midway(request, operators):
    """At each point that some order of the steps passes."""
    for party, steps in zip(BOTH, request.param, strict=True):
        operators.take(party, *steps)
    return operators


def test_a_new_session_and_an_absent_receiver_at_every_point(job, midway):
    tag = midway.leave_values(GUEST)
    midway.start(HOST)
    midway.receive(GUEST, tag)
    midway.stop(HOST)
    midway.assert_nothing_dropped()

    job.session = "together"
    midway.start(*BOTH)
    midway.talk()
    midway.assert_logs_agree()
    for has_state in True, False:  # The host has just read the guest's keys, and then leaves.
        midway.stop(HOST)
        tag = midway.send(GUEST)
        midway.stop(GUEST)
        if not has_state:
            del job.volumes[HOST]
        midway.start(HOST)
        midway.receive(GUEST, tag)
        midway.start(GUEST)
        midway.talk()
        midway.assert_nothing_dropped()


@pytest.mark.parametrize("steps", random.Random(0).sample(list(interleavings()), 12), ids=named)
def test_a_running_session_in_any_order(job, operators, steps):
    operators.start(*BOTH)
    for party, step in steps:
        operators.talk()
        sleep(1)
        operators.take(party, step)
    operators.talk()
    operators.stop(*BOTH)
    operators.assert_nothing_dropped()
    operators.assert_logs_agree()


@pytest.mark.parametrize("steps", random.Random(1).sample(list(interleavings()), 12), ids=named)
def test_values_that_wait_across_each_step(job, operators, steps):
    """They need their sender again only if the step takes away a key under which they are sealed."""
    chance = random.Random(named(steps))
    for party, step in steps:
        sender = chance.choice(BOTH)
        tag = operators.leave_values(sender)
        operators.take(party, step)
        if chance.random() < 0.5:
            job.volumes.pop(OTHER[sender], None)
        operators.start(OTHER[sender])
        operators.receive(sender, tag)
        operators.start(sender)
        operators.talk()
        operators.stop(*BOTH)


@pytest.mark.parametrize("party", BOTH, ids=["the sender's key is retired", "the receiver's key is deleted"])
def test_values_under_a_key_that_is_gone_are_sent_again(job, operators, party):
    tag = operators.leave_values(GUEST)
    operators.take(party, ADD, OWN, PEER, DELETE)
    operators.start(HOST)
    with pytest.raises(ConfigError, match="keys do not match"):
        operators.receive(GUEST, tag)
    operators.start(GUEST)
    operators.running[GUEST].flush()
    operators.receive(GUEST, tag)


@pytest.mark.parametrize("seed", range(8))
def test_steps_in_an_order_that_the_runbook_forbids_lose_nothing(job, operators, seed):
    """A key is deleted before the peer has retired it, with values in flight."""
    chance, left = random.Random(seed), {party: [ADD, OWN, DELETE, PEER] for party in BOTH}
    operators.start(*BOTH)
    sent = []
    for party in chance.sample(4 * BOTH, 8):
        sent += [(sender, operators.send(sender)) for sender in BOTH]
        operators.take(party, left[party].pop(0))
    for sender, tag in sent:
        operators.receive(sender, tag)
    operators.talk()
    operators.assert_logs_agree()


@pytest.mark.parametrize("listed", range(4))
def test_the_receiver_may_list_any_key_of_several(job, operators, listed):
    for number in range(1, 4):
        operators.take(GUEST, ADD, OWN, *[PEER] * (number == listed))
    tag = operators.leave_values(GUEST)
    operators.start(HOST)
    operators.receive(GUEST, tag)
    operators.assert_nothing_dropped()
    assert len(operators.records(HOST, "keys")) == 3 - listed


def test_a_receiver_that_is_killed_and_loses_its_state_learns_the_key_again(job, operators):
    operators.take(GUEST, ADD)
    operators.take(HOST, ADD)
    operators.start(*BOTH)
    operators.talk()
    job.kill(HOST)
    del job.volumes[HOST]
    tag = operators.send(GUEST)
    operators.start(HOST)
    operators.receive(GUEST, tag)


def test_a_key_that_cannot_be_stored_holds_up_what_follows_it(job, operators):
    operators.take(GUEST, ADD)
    tag = operators.leave_values(GUEST)
    waiting = [job.queue(HOST, lane) for lane in (Lane.CONTROL, Lane.DATA)]
    with job.not_reading(HOST):
        operators.connect(HOST, disk=(disk := Failing("write", "journal")))
        disk.error = errno.ENOSPC
    wait_until(lambda: disk.failures > 10, "several tries")
    assert [job.queue(HOST, lane)[0] for lane in (Lane.CONTROL, Lane.DATA)] == [each[0] for each in waiting]
    job.kill(HOST)
    operators.start(HOST)
    operators.receive(GUEST, tag)


def test_a_reload_tells_an_idle_peer_and_then_preambles_stop(job, operators):
    operators.start(*BOTH)
    operators.talk()
    operators.take(GUEST, ADD)
    wait_until(lambda: operators.records(HOST, "keys"), "the host to learn the key", 1)
    sleep(1)
    job.tap.sent.clear()
    operators.talk()
    assert [message for message in job.tap.sent if message.opened.is_optional] == []


def test_an_absent_peer_gets_a_preamble_each_second_and_after_a_reconnection(job, operators):
    def count_after_sending():
        for _ in range(5):
            operators.send(GUEST)
        sleep(0.1)
        opened = map(job.tap.envelopes_of(HOST).unwrap, job.queue(HOST, Lane.DATA))
        return sum(message.is_optional for message in opened)

    operators.take(GUEST, ADD)
    operators.start(GUEST)
    assert [count_after_sending(), count_after_sending()] == [1, 1]
    sleep(1)
    assert count_after_sending() == 2
    job.line(GUEST).cut()
    sleep(0.6)
    assert count_after_sending() == 3


def test_a_replaced_key_stays_cut_off_with_all_that_it_vouches_for(job, operators):
    (stolen := job.folder / "stolen.key").write_text(job.key_file(GUEST).read_text())
    rotate_key_file(stolen)
    theft = {"private_key": str(stolen), "parties": [job.member(party) for party in BOTH]}
    operators.start(HOST)
    thief = operators.connect(GUEST, state_dir=job.folder / "thief", **theft)
    thief.remote("forged", "value", 0, HOST)
    assert operators.running[HOST].get("value", 0, GUEST) == ["forged"]
    job.key_file(GUEST).unlink()
    operators.take(GUEST, OWN, PEER)
    rotate_key_file(stolen)
    thief.reload()
    thief.remote(VALUES["large"], "value", 1, HOST)
    with pytest.raises(ConfigError, match="keys do not match"):
        operators.running[HOST].get("value", 1, GUEST)
    job.kill(GUEST)
    assert len([entry for entry in operators.records(HOST, "keys") if entry.peer]) == 1
    operators.start(GUEST)
    operators.talk()


@pytest.mark.parametrize("is_sealed", [True, False])
def test_only_a_reload_that_changes_a_party_or_a_key_is_logged(job, is_sealed):
    def logged_after_reloading():
        guest.reload()
        guest.reload()
        return sum(entry.kind == "keys" for entry in verify(job.log_of(GUEST)).entries)

    job.is_sealed = is_sealed
    guest = job.connect(GUEST)
    job.shared["staging"] = {"keep_for": "7d"}
    assert logged_after_reloading() == 0
    job.shared["parties"] = [GUEST, HOST, "host:10001"]
    assert logged_after_reloading() == 1
    for count, party in enumerate(BOTH if is_sealed else (), 2):
        rotate_key_file(job.key_file(party))
        assert logged_after_reloading() == count
