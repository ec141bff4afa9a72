"""Services that start in any order, and machines that lack something."""

import errno
import glob
import math
import os
import pwd
from urllib.parse import urlsplit

import pytest

import federation
from federation import BrokerError, ConfigError
from tests.deployments import NETWORKED, on
from tests.jobs import GUEST, HOST, MIB, in_background, noise
from tests.testbed.servers import free_port, wait_until


def with_port(url, port):
    return url.replace(f":{urlsplit(url).port}", f":{port}")


@on(*NETWORKED)
def test_connect_waits_for_a_broker_that_starts_later(job, proxy_to, caplog):
    late = {"url": with_port(job.deployment.url, port := free_port())}
    connecting = in_background(job.connect, GUEST, broker=late, timeouts={"connect": 120})
    wait_until(lambda: "trying for up to 120 s" in caplog.text, "the first attempt")
    proxy_to(job.deployment.url, math.inf, 0, port)
    connecting.result(120).remote(1, "value", 0, HOST)
    assert job.connect(HOST).get("value", 0, GUEST) == [1]


@on(*NETWORKED)
def test_connect_gives_up_and_names_every_node(job):
    ports = free_port(), free_port()
    absent = {"url": [with_port(job.deployment.url, port) for port in ports]}
    with pytest.raises(BrokerError, match=rf"timeouts.connect is 1 s\).*{ports[0]}: .*refused.*{ports[1]}: .*refused"):
        job.connect(GUEST, broker=absent, timeouts={"connect": 1})


@on("rabbitmq")
def test_a_wrong_password_is_not_waited_on(job, rabbit_node):
    with pytest.raises(BrokerError, match="login was refused"):
        job.connect(GUEST, broker={"url": rabbit_node.url.replace(":guest", ":wrong")}, timeouts={"connect": "1d"})


@on("local")
def test_a_user_without_a_home_is_told_what_to_set(job, monkeypatch):
    monkeypatch.delenv("HOME")
    monkeypatch.delenv("XDG_STATE_HOME")
    monkeypatch.setattr(os, "getuid", lambda: max(user.pw_uid for user in pwd.getpwall()) + 1)
    with pytest.raises(ConfigError, match="no home folder; set XDG_STATE_HOME, or give state_dir"):
        federation.connect({"session": job.session, "party": GUEST, "parties": [GUEST, HOST]})
    job.connect(GUEST).close()


@on("local")
def test_destroy_leaves_nothing_where_open_files_cannot_be_removed(job, monkeypatch):
    """NFS renames such a file, refuses to remove it under that name, and drops it when it is closed."""
    unlink, close, kept = os.unlink, os.close, {}

    def is_open(path):
        return path in map(os.path.realpath, glob.glob("/proc/self/fd/*"))

    def unlink_unless_open(name, *, dir_fd=None):
        path = os.path.realpath(name if dir_fd is None else f"/proc/self/fd/{dir_fd}/{name}")
        if path in kept:
            raise OSError(errno.EBUSY, "busy")
        if not is_open(path) or "/staging/" not in path:
            return unlink(path)
        os.rename(path, stand_in := f"{os.path.dirname(path)}/.nfs{len(kept)}")
        kept[stand_in] = True

    def close_and_drop(descriptor):
        close(descriptor)
        for path in [path for path, is_there in list(kept.items()) if is_there and not is_open(path)]:
            kept[path] = False
            unlink(path)

    guest, host = job.connect(GUEST), job.connect(HOST)
    guest.remote(noise(2 * MIB), "value", 0, HOST)
    host.get("value", 0, GUEST)
    guest.destroy()
    monkeypatch.setattr(os, "unlink", unlink_unless_open)
    monkeypatch.setattr(os, "close", close_and_drop)
    host.destroy()
    assert kept
    assert os.listdir(job.folder / "state/staging") == []


def test_connect_reads_the_party_file_that_the_environment_names(tmp_path, monkeypatch):
    monkeypatch.delenv("FEDBUS_CONFIG", raising=False)
    with pytest.raises(ConfigError, match="FEDBUS_CONFIG"):
        federation.connect()
    (file := tmp_path / "guest.yaml").write_text(f"session: s\nparty: {GUEST}\nparties: [{GUEST}]")
    monkeypatch.setenv("FEDBUS_CONFIG", str(file))
    with federation.connect(session="other") as fed:
        assert (str(fed.party), fed.session_id) == (GUEST, "other")
