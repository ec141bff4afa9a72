"""A model goes out once, and later as what has changed."""

import itertools

import msgspec
import numpy as np
import pytest

from federation.party import as_party
from federation.protocol.send.pacing import Speed
from federation.wire.frames import Lane, NoBase, Patch, Shared, encode_frame
from tests.jobs import ARBITER, HOST, HOST2, HOST3, KIB, MIB, noise
from tests.protocol.pair import sleep, wait_until
from tests.rounds import CLIENTS, LINE, MODEL, assert_only_changes_travel, measure_line, share_sent
from tests.taps import dropping
from tests.wire.test_patches import trained


def join(job, clients=CLIENTS, arbiter=None, slow=None, **settings):
    """`slow` is the party behind a slow line."""
    job.shared["parties"] = [ARBITER, *CLIENTS]
    if slow:
        job.line(slow).upload = LINE
    feds = [job.connect(ARBITER, **arbiter or {}), *(job.connect(client, **settings) for client in clients)]
    feds[0].remote(None, "hello", 0, clients)
    sleep(1)  # For their answers.
    return feds


@pytest.mark.parametrize("size", [200 * KIB, 12 * MIB])
@pytest.mark.parametrize("is_sealed", [True, False])
def test_a_value_for_several_is_uploaded_once(job, size, is_sealed):
    job.is_sealed = is_sealed
    arbiter, *clients = join(job)
    assert 1 < share_sent(arbiter, clients, noise(size), 0) < 1.05
    assert all(each.bytes_sent > size and not each.resends for each in arbiter.stats().values())


def test_repair_goes_only_to_whoever_lacks_something(job):
    arbiter, *clients = join(job)
    shares = itertools.count()
    job.tap.alter = dropping(lambda message: message.receiver == HOST2 and Shared in message.kinds and not next(shares))
    assert 1.05 < share_sent(arbiter, clients, noise(12 * MIB), 0) < 1.15
    assert [arbiter.stats()[as_party(client)].resends for client in CLIENTS] == [0, 1, 0]


def test_one_who_comes_later_holds_nobody_back_and_gets_its_own_copy(job):
    arbiter, *clients = join(job, CLIENTS[:2], arbiter={"window": "4MiB"})
    arbiter.remote(noise(20 * MIB), "model", 0, CLIENTS)
    for client in clients:
        assert (client.get("model", 0, ARBITER)[0] == noise(20 * MIB)).all()
    assert (job.connect(HOST3).get("model", 0, ARBITER)[0] == noise(20 * MIB)).all()


def test_on_a_slow_line_only_what_changed_travels(job):
    arbiter, *clients = join(job, slow=ARBITER)
    assert_only_changes_travel(job, arbiter, clients)


def test_receipts_that_come_in_a_bunch_do_not_make_a_line_look_fast():
    speed, times = Speed(), [0, 0.125, 0.25, 0.375, 0.5]
    marks = [speed.mark(at, is_idle=at == 0) for at in times]
    for at, size in zip(times, [1e6, 1e6, 1e6, 1e6, 0], strict=True):
        speed.on_delivered(size, at)
    speed.on_sample(marks[-1], 0.5, 0.51, has_queued=True)
    assert speed.limit() == 8e6


def test_an_answer_refers_to_the_model_that_came_the_other_way(job):
    arbiter, client = join(job, [HOST], slow=HOST)
    measure_line(client, [arbiter])
    share_sent(arbiter, [client], MODEL, 0)
    assert share_sent(client, [arbiter], trained(MODEL), 0, "update") < 0.65


def test_nothing_refers_to_what_a_third_party_sent_or_was_sent(job):
    arbiter, one, other = join(job, [HOST, HOST2], slow=ARBITER)
    measure_line(arbiter, [one, other])
    share_sent(arbiter, [one], noise(4 * MIB, 2), 0)
    share_sent(one, [arbiter], noise(4 * MIB, 3), 0)
    assert share_sent(arbiter, [other], [noise(4 * MIB, 2), noise(4 * MIB, 3)], 0) > 1
    assert share_sent(arbiter, [one], noise(4 * MIB, 2), 1) < 0.01


@pytest.mark.parametrize("model_goes", ["to the host", "from the host"])
@pytest.mark.parametrize("asker", [HOST, HOST2])
def test_a_patch_cannot_draw_on_what_passed_between_others(job, asker, model_goes):
    """Or a party could learn whether it has guessed another's value."""
    arbiter, host, _ = join(job, [HOST, HOST2], slow=ARBITER)
    measure_line(arbiter, [host])
    sender, receiver = (arbiter, host) if model_goes == "to the host" else (host, arbiter)
    share_sent(sender, [receiver], model := noise(4 * MIB), 0)
    share_sent(arbiter, [host], model, 1, "model" if sender is arbiter else "answer")
    patch, payload = [each for message in job.tap.sent for each in message.opened.frames if isinstance(each[0], Patch)][
        -2
    ]

    job.tap.sent.clear()
    frames = [encode_frame(msgspec.structs.replace(patch, attempt=bytes(16)), len(payload)), payload]
    job.inject(ARBITER, job.tap.envelopes_of(asker).wrap(arbiter.party, frames), Lane.DATA)
    sleep(1)
    refused = [
        (message.receiver, frame) for message in job.tap.sent for frame in message.frames if isinstance(frame, NoBase)
    ]
    assert refused == ([] if asker == HOST else [(HOST2, NoBase(patch.base))])


@pytest.mark.parametrize("loss", ["released", "deleted", "damaged", "the sender's is deleted"])
def test_if_the_base_is_gone_the_value_comes_in_full(job, loss, caplog):
    arbiter, client = join(job, [HOST], slow=ARBITER, staging={"keep_tags": 0 if loss == "released" else 2})
    share_sent(arbiter, [client], noise(12 * MIB, 1), 0, "to measure the line")
    share_sent(arbiter, [client], noise(8 * MIB), 0)
    wait_until(lambda: not job.files(ARBITER, "out"), "the slices to become a base")
    owner, side = (ARBITER, "bases") if "sender" in loss else (HOST, "in")
    for path, content in job.files(owner, side).items():
        if loss == "damaged":
            content[:] = bytes(len(content))
        else:
            del job.volumes[owner].files[path]
    assert 1 < share_sent(arbiter, [client], noise(8 * MIB), 1) < 1.1
    assert (NoBase in job.tap.kinds) == (owner == HOST)
    assert not caplog.text


@pytest.mark.parametrize("who", ["sender", "receiver", "nobody"])
def test_one_setting_turns_it_off(job, who):
    arbiter, client = join(job, [HOST], slow=ARBITER, arbiter={"compress": who != "sender"}, compress=who != "receiver")
    share_sent(arbiter, [client], noise(12 * MIB), 0, "to measure the line")
    is_off = who != "nobody"
    assert [share_sent(arbiter, [client], MODEL, tag) > 1 for tag in range(2)] == [is_off, is_off]
    assert (job.staged_bytes(ARBITER, "bases") == 0) == is_off
    assert (share_sent(arbiter, [client], np.zeros(MIB), 2) > 1) == (who == "sender")


def test_a_receiver_that_restarts_still_has_its_base(job):
    job.shared["resume"] = True
    arbiter, client = join(job, [HOST], slow=ARBITER)
    measure_line(arbiter, [client])
    share_sent(arbiter, [client], MODEL, 0)
    client.close()
    client = job.connect(HOST)
    client.remote(None, "back", 0, ARBITER)
    arbiter.get("back", 0, HOST)
    sleep(1)  # For its answer.
    assert share_sent(arbiter, [client], MODEL, 1) < 0.01
