"""The embedded bus between Unix users. Only root can play two, but anyone can check the permissions."""

import os
import stat
import struct
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest

from mq_backends import BackendError, Settings, Topic
from mq_backends.local import LocalBackend

GROUP = 61000 if os.geteuid() == 0 else max(os.getgroups(), default=os.getegid(), key=lambda gid: gid != os.getegid())

TWO_USERS = """
import os, sys
from mq_backends import Settings, Topic
from mq_backends.local import LocalBackend

bus, umask, group = sys.argv[1], int(sys.argv[2]), int(sys.argv[3])
os.umask(umask)

def become(user):
    if os.getuid() == 0:
        os.seteuid(0)
        os.setgroups([group])
        os.setegid(user)
        os.seteuid(user)
    return LocalBackend(Settings(url=f"file://{bus}", sync=True))

def take(loan):
    message = loan.next(0).read()
    loan.settle(1)
    return message

written_first, read_first = topics = Topic("written-first"), Topic("read-first")
become(61001).publish(written_first, b"early", keep=True)
reader = become(61002)
loans = [reader.borrow(topic, 1) for topic in topics]
assert (take(loans[0]), loans[1].next(0)) == (b"early", None)
writer = become(61001)
writer.share(topics, b"shared")
writer.publish(read_first, b"left", keep=True)
writer.flush(1)
become(61002)
assert [take(loan) for loan in loans] == [b"shared"] * 2
reader.close()
for folder, _, names in os.walk(bus):
    for path in [os.path.join(folder, name) for name in names] + [folder] * (folder != bus):
        print(os.path.basename(path).rpartition(".")[2], oct(os.stat(path).st_mode & 0o777), os.stat(path).st_gid)
successor = become(61001)
assert take(successor.borrow(read_first, 1)) == b"left"
successor.publish(written_first, b"unread", keep=True)
successor.remove([read_first])
become(61002).remove([written_first])
"""


@pytest.fixture
def bus():
    """Other users cannot enter pytest's folders."""
    with tempfile.TemporaryDirectory() as folder:
        os.chown(folder, -1, GROUP)
        yield Path(folder)


@pytest.mark.parametrize("umask", [0o022, 0o077], ids=oct)
@pytest.mark.parametrize("mode", [0o770, 0o2770, 0o777, 0o1777], ids=oct)
def test_users_who_may_write_the_folder_share_all_that_is_in_it(bus, mode, umask):
    bus.chmod(mode)
    command = [sys.executable, "-c", TWO_USERS, bus, str(umask), str(GROUP)]
    seen = subprocess.check_output(command, cwd=Path(__file__).parents[2], text=True).splitlines()
    folders = {f"{name} {oct(mode & 0o777)} {GROUP}" for name in ("written-first", "read-first")}
    assert set(seen) == folders | {f"{name} {oct(mode & 0o666)} {GROUP}" for name in ("lock", "bell", "msg")}
    assert not list(bus.glob("*/*" if mode & stat.S_ISVTX else "*"))


@pytest.mark.parametrize("mode", [None, 0o755], ids=["ours", "readable"])
def test_a_folder_that_nobody_else_may_write_stays_private(tmp_path, mode):
    bus, umask = tmp_path / "bus", os.umask(0)
    try:
        if mode:
            bus.mkdir(mode)
        backend = LocalBackend(Settings(url=bus.as_uri()))
        if not mode:
            bus.rmdir()
        backend.publish(Topic("a"), b"private", keep=True)
    finally:
        os.umask(umask)
    assert stat.S_IMODE(bus.stat().st_mode) == (mode or 0o700)
    assert [stat.S_IMODE(path.stat().st_mode) for path in sorted(bus.rglob("*"))] == [0o700, 0o600, 0o600]


@pytest.mark.parametrize(("name", "content"), [("bell", "private"), ("0.msg", "private"), ("lock", None)])
def test_a_link_in_a_topic_is_not_followed(bus, tmp_path, name, content):
    backend, own, link = LocalBackend(Settings(url=bus.as_uri())), tmp_path / "own", bus / "a" / name
    if content:
        own.write_text(content)
    backend.publish(Topic("a"), b"first", keep=True)
    link.unlink(missing_ok=True)
    link.symlink_to(own)
    backend.publish(Topic("a"), b"second", keep=True)
    with pytest.raises(BackendError, match=f"symbolic links.*{name}"):
        backend.borrow(Topic("a"), 1).next(0)
    backend.close()
    assert (own.read_text() if own.exists() else None) == content


@pytest.mark.parametrize(
    "use",
    [
        lambda backend, topic: backend.publish(topic, b"kept", keep=True),
        lambda backend, topic: backend.publish(topic, b"passing", keep=False),
        lambda backend, topic: backend.share([topic], b"shared"),
        lambda backend, topic: backend.subscribe(topic, bool),
        lambda backend, topic: backend.borrow(topic, 1),
        lambda backend, topic: backend.count_waiting(topic),
    ],
    ids=["keep", "publish", "share", "subscribe", "borrow", "count"],
)
def test_a_link_in_a_topics_place_is_not_followed(bus, tmp_path, use):
    backend = LocalBackend(Settings(url=bus.as_uri()))
    (own := tmp_path / "own").mkdir()
    (bus / "a").symlink_to(own)
    with pytest.raises(BackendError, match="/a is a symbolic link"):
        use(backend, Topic("a"))
    assert list(own.iterdir()) == []


@pytest.mark.skipif(sys.platform != "linux", reason="these are Linux's ACLs")
@pytest.mark.parametrize(("kind", "group", "mode"), [("access", 5, 0o700), ("access", 7, 0o770), ("default", 5, 0o770)])
def test_an_acl_for_one_user_gives_the_folders_group_no_more(bus, kind, group, mode):
    entries = (1, 7, 0), (2, 7, 61001), (4, group, 0), (16, 7, 0), (32, 0, 0)  # Owner, user, group, mask and others.
    acl = struct.pack("<I", 2) + b"".join(struct.pack("<HHI", *entry) for entry in entries)
    os.setxattr(bus, f"system.posix_acl_{kind}", acl)
    LocalBackend(Settings(url=bus.as_uri())).publish(Topic("a"), b"private", keep=True)
    assert stat.S_IMODE((bus / "a").stat().st_mode) == mode
    assert ("system.posix_acl_access" in os.listxattr(bus / "a")) == (kind == "default")
