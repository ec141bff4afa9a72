"""`Files`"""

import os

import pytest

from federation import ConfigError, CorruptDataError, Files, Table
from federation.files import build_files
from tests.codec.helpers import Call, round_trip
from tests.deployments import SHARED, on
from tests.jobs import GUEST, HOST, MIB, noise


def contents(folder):
    return {str(path.relative_to(folder)): path.is_file() and path.read_bytes() for path in folder.rglob("*")}


@pytest.fixture
def checkpoint(tmp_path):
    (folder := tmp_path / "checkpoint").mkdir()
    (folder / "shards/empty folder").mkdir(parents=True)
    (folder / "shards/model.bin").write_bytes(noise(3 * MIB + 8).tobytes())
    for name in (".hidden", "größe \\ .txt", os.fsdecode(b"\xff")):
        (folder / name).write_text("text")
    (folder / "empty").touch()
    (folder / "link").symlink_to(".hidden")
    return folder


@on(*SHARED)
def test_a_folder_and_a_file_arrive_as_they_were(job, checkpoint, tmp_path):
    value = {"step": 3, "all": Files(checkpoint), "one": Files(checkpoint / "shards/model.bin")}
    job.connect(GUEST).remote(value, "checkpoint", 0, HOST)
    (received,) = job.connect(HOST).get("checkpoint", 0, GUEST)
    assert contents(received["all"].save(tmp_path / "new/all")) == contents(checkpoint)
    assert received["one"].save(tmp_path) == tmp_path / "model.bin"
    assert (tmp_path / "model.bin").read_bytes() == (checkpoint / "shards/model.bin").read_bytes()
    assert contents(round_trip(received["all"]).save(tmp_path / "passed on")) == contents(checkpoint)


def test_a_link_out_of_the_folder_is_sent_only_on_request(checkpoint, tmp_path):
    (tmp_path / "private").write_text("secret")
    (checkpoint / "out").symlink_to(tmp_path / "private")
    with pytest.raises(ConfigError, match="leads out of the folder"):
        Files(checkpoint)
    saved = round_trip(Files(checkpoint, follow_links=True)).save(tmp_path / "saved")
    assert ((saved / "out").read_text(), (saved / "out").is_symlink()) == ("secret", False)


@pytest.mark.parametrize(
    "listing",
    [["../a"], ["/a"], ["../", "../a"], ["a/", "a/../../b"], [""], ["a", "a"], ["a", "a/"], ["a\0"], ["\udc2f"], [1]],
    ids=ascii,
)
def test_no_name_leads_out(listing):
    with pytest.raises(CorruptDataError):
        round_trip(Call(build_files, True, listing, Table.from_pairs([])))


def test_save_follows_no_link_and_replaces_nothing_unasked(checkpoint, tmp_path):
    received, target, outside = round_trip(Files(checkpoint)), tmp_path / "target", tmp_path / "outside"
    target.mkdir(), outside.mkdir()
    (target / "shards").symlink_to(outside)
    with pytest.raises(FileExistsError):
        received.save(target, overwrite=True)
    (target / "shards").unlink()
    (target / "empty").symlink_to(outside / "planted")
    with pytest.raises(FileExistsError, match="overwrite=True"):
        received.save(target)
    assert contents(received.save(target, overwrite=True)) == contents(checkpoint)
    assert contents(outside) == {}


def test_a_failed_save_leaves_nothing(tmp_path):
    forged = round_trip(Call(build_files, True, ["a"], Table.from_pairs([(0, b"good"), (1, b"bad")])))
    with pytest.raises(CorruptDataError):
        forged.save(tmp_path / "target")
    assert contents(tmp_path / "target") == {}
