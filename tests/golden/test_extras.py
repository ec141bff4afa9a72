"""A folder as a value, and Flower's messages and state, as each release stored them."""

import pytest

from federation import CorruptDataError
from federation.config import load_config
from federation.integrations.flower import state
from federation.integrations.flower.messages import Checkpoint, Reply, Request, Welcome, content_of, from_value
from federation.integrations.flower.party_file import PartyFile
from tests.codec.helpers import Stream
from tests.golden import each_sample
from tests.golden.make_extras import FILES
from tests.jobs import HOST

pytestmark = each_sample("extras")


def value_in(file):
    return Stream(file.read_bytes()).decoded()


def assert_whole(records):
    content = content_of(records)
    (array,) = content["arrays"].to_numpy_ndarrays()
    assert (array.dtype, array.tolist()) == ("float32", [1, 2])
    assert (dict(content["config"]), dict(content["metrics"])) == ({"lr": 0.5}, {"n": [3, 4]})


def test_a_folder_is_saved(sample, tmp_path):
    files = value_in(sample / "files")
    folder = files.save(tmp_path / "saved")
    assert {name: (folder / name).read_bytes() for name in files.names} == FILES


def restored_in(folder):
    settings = {"session": "golden", "party": HOST, "parties": [HOST], "state_dir": folder}
    config = load_config(settings, broker={"url": (folder / "bus").as_uri()})
    with state.join(PartyFile(config, lambda: config), config.party, fresh=False) as fed:
        return state.restore(fed, config)


def test_flowers_state_opens(sample):
    if (file := sample / "flower.checkpoint").exists():
        saved = from_value(value_in(file), Checkpoint)
        assert (saved.next_serial, saved.is_over) == (9, True)
        assert_whole(saved.replies["5"].content)
        assert_whole(saved.pending["8"].content)
    else:
        saved = restored_in(sample)
    assert saved.run_id == 7
    assert_whole(saved.state)


def test_flowers_messages_open(sample):
    welcome = from_value(value_in(sample / "flower.welcome"), Welcome)
    version = 1 if sample.name == "release-0.2" else 2
    now, created_at, after, ttl = (0, 0, {}, None) if version == 1 else (1.6e9, 1.5e9, {3: "5"}, 30.0)
    assert welcome == Welcome("ab", "app 1.0", ["5", "8"], 9, ["5"], now, version=version)
    request = from_value(value_in(sample / "flower.request"), Request)
    facts = "app 1.0", 7, {"rounds": 2}, "train", "1", 60.0
    assert request == Request(*facts, request.content, created_at, after, version=version)
    assert_whole(request.content)
    reply = from_value(value_in(sample / "flower.reply"), Reply)
    assert (reply.error, reply.ttl) == ((2, "ValueError"), ttl)
    assert_whole(reply.content)


def test_flowers_newer_messages_are_refused(sample):
    with pytest.raises(CorruptDataError, match="from a newer fedbus"):
        from_value(value_in(sample / "flower.reply") | {"version": 99}, Reply)
