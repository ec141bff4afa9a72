"""`save` and `state`, and what a resumed run can fetch again."""

import errno
from itertools import count
from types import SimpleNamespace

import numpy as np
import pytest

from federation import (
    CorruptDataError,
    DuplicateTransferError,
    FederationError,
    LimitError,
    Table,
    TransferTimeoutError,
)
from tests.jobs import GUEST, HOST, KIB, MIB, noise
from tests.protocol.pair import in_background, sleep, wait_until
from tests.simulation.tasks import Killed


def checkpoint_files(job, party):
    return {path: inode for path, inode in job.volumes[party].files.items() if "/checkpoint." in path}


def send_rounds(guest, host, tags, size):
    for tag in tags:
        guest.remote(noise(size, tag), "model", tag, HOST)
        host.get("model", tag, GUEST)


def test_the_state_is_any_value_as_it_was_when_saved(job):
    guest, weights = job.join(GUEST), noise(9 * MIB)
    assert guest.state is None
    guest.save({"weights": weights, "rows": Table.from_pairs(enumerate("ab")), "step": lambda x: x + 1})
    weights[:] = 0
    guest.state["weights"][:] = 1
    job.kill(GUEST)
    with job.join(GUEST) as guest:
        pass
    state = guest.state
    assert np.array_equal(state["weights"], noise(9 * MIB))
    assert (list(state["rows"]), state["step"](1)) == ([(0, "a"), (1, "b")], 2)
    assert job.join(GUEST).state is None


@pytest.mark.parametrize("size", [8, 200 * KIB])
def test_all_that_was_fetched_since_the_save_comes_again_and_the_rest_is_released(job, size):
    guest, host = job.join(GUEST), job.join(HOST)
    send_rounds(guest, host, range(3), size)
    host.save(3)
    assert job.staged_bytes(HOST, "in") == 0
    send_rounds(guest, host, range(3, 30), size)
    for _ in range(2):
        sleep(2)
        job.kill(HOST)
        (host := job.join(HOST)).save(host.state)  # As at the top of a loop.
        assert all(np.array_equal(host.get("model", tag, GUEST)[0], noise(size, tag)) for tag in range(3, 30))
    with pytest.raises(DuplicateTransferError, match="before the last save"):
        host.get("model", 2, GUEST)
    assert len(checkpoint_files(job, HOST)) == 1


@pytest.mark.parametrize("supersede", [True, False])
def test_latest_and_incoming_do_not_give_again_what_was_fetched_before_the_save(job, supersede):
    guest, host = job.join(GUEST), job.join(HOST)
    guest.remote(1, "model", 1, HOST, supersede=supersede)
    host.save(host.latest("model", GUEST))
    job.kill(HOST)
    host = job.join(HOST)
    with pytest.raises(TransferTimeoutError):
        next(host.incoming(timeout=20))
    waiting = in_background(host.latest, "model", GUEST)
    sleep(200)
    guest.remote(2, "model", 2, HOST, supersede=supersede)
    assert waiting.result(1) == ("2", 2)


def test_a_client_that_never_saves_keeps_only_its_newest_models(job):
    guest, host = job.join(GUEST), job.join(HOST)
    for tag in range(10):
        guest.remote(noise(200 * KIB, tag), "model", tag, HOST, supersede=True)
        host.latest("model", GUEST)
    wait_until(lambda: len(job.files(HOST, "in")) == 2, "older models to go")
    job.kill(HOST)
    assert job.join(HOST).latest("model", GUEST)[0] == "9"


def test_a_job_that_fetches_more_than_fits_between_saves_goes_on_and_is_warned(job, caplog):
    guest, host = job.join(GUEST), job.join(HOST, staging={"limit": "1MiB"})
    send_rounds(guest, host, range(10), 200 * KIB)
    assert caplog.text.count("call save() more often") == 1
    job.kill(HOST)
    with pytest.raises(DuplicateTransferError, match=r"its room was needed.*FEDBUS_FRESH"):
        job.join(HOST).get("model", 0, GUEST)


@pytest.mark.parametrize("blow", ["kill", "power cut", "error"])
def test_a_save_takes_effect_wholly_or_not_at_all(job, blow):
    """It is struck at each of its disk operations in turn."""
    outcomes = set()
    for step in count():
        left = [-1]

        def before(operation, path, left=left, step=step):
            left[0] -= 1
            if left[0] == -1 and blow == "error":
                raise OSError(errno.EIO, "it failed")
            if left[0] == -1:
                job.kill(HOST) if blow == "kill" else job.cut_power(HOST, step)
                raise Killed

        guest, host = job.join(GUEST, fresh=True), job.join(HOST, SimpleNamespace(before=before))
        host.save("old")
        send_rounds(guest, host, [1], 200 * KIB)
        guest.flush()
        with job.not_reading(GUEST):
            host.remote(noise(200 * KIB), "update", 1, GUEST)
            left[0], has_returned = step, False
            try:
                host.save("new")
                has_returned = True
            except (Killed, FederationError):
                pass
            was_spared, left[0] = left[0] >= 0, -1
            job.cut_power(HOST, step)
            job.wipe_broker()
        host = job.join(HOST)
        outcomes.add(host.state)
        if host.state == "old":
            assert not has_returned
            assert np.array_equal(host.get("model", 1, GUEST)[0], noise(200 * KIB, 1))
        else:
            assert np.array_equal(guest.get("update", 1, HOST)[0], noise(200 * KIB))
            with pytest.raises(DuplicateTransferError, match="before the last save"):
                host.get("model", 1, GUEST)
        assert len(checkpoint_files(job, HOST)) == 1
        job.kill(GUEST)
        job.kill(HOST)
        if was_spared:
            break
    assert outcomes == {"old", "new"}


def test_a_state_that_cannot_be_saved_leaves_the_last_one(job):
    (guest := job.join(GUEST)).save("old")
    with pytest.raises(TypeError, match="cannot be pickled"):
        guest.save([bytes(MIB), (each for each in ())])
    job.volumes[GUEST].capacity = 20 * MIB
    with pytest.raises(LimitError, match="is full"):
        guest.save(noise(16 * MIB))
    assert (guest.state, len(checkpoint_files(job, GUEST))) == ("old", 1)
    guest.save("new")
    assert guest.state == "new"


@pytest.mark.parametrize("harm", ["a bit", "the file", "the journal"])
def test_a_damaged_checkpoint_is_an_error_until_the_leader_starts_over(job, harm):
    job.join(GUEST).save("saved")
    job.kill(GUEST)
    ((path, inode),), files = checkpoint_files(job, GUEST).items(), job.volumes[GUEST].files
    if harm == "the file":
        del files[path]
    else:
        (inode if harm == "a bit" else files[path.replace("checkpoint.1", "journal")]).content[20] ^= 1
    with pytest.raises(CorruptDataError, match="FEDBUS_FRESH"):
        assert job.join(GUEST).state
    job.kill(GUEST)
    assert job.join(GUEST, fresh=True).state is None
