"""Whoever may write in the bus's folder may use all that is in it, and nobody else, whatever each one's umask is."""

import os
import secrets
import shutil
import struct
from contextlib import suppress
from functools import partial
from pathlib import Path

LOCK = "lock"
_ACL_GROUP = 4


def open_entry(path: str | Path, flags: int, mode: int = 0o600) -> int:
    """Another user's link must not lead us to a file of our own, nor may a pipe in a file's place hold us up."""
    return os.open(path, flags | os.O_NOFOLLOW | os.O_NONBLOCK, mode)


class Permissions:
    def __init__(self, root: Path) -> None:
        _make_private(root)
        status, user = root.stat(), os.geteuid()
        # Under an ACL, the mode shows the most that any entry grants, in place of the group's rights.
        group = status.st_mode >> 3 & _acl(root, "access").get(_ACL_GROUP, 0o7)
        group, others = (0o7 if rights & 0o3 == 0o3 else 0 for rights in (group, status.st_mode))
        self._mode = 0o700 | group << 3 | others
        # A group other than the folder's counts among the others.
        self._mode_without_group = 0o700 | others << 3 | others
        self._owners = status.st_uid if user == 0 else -1, status.st_gid
        self._is_shared = self._mode != 0o700 or user != status.st_uid
        if _acl(root, "default"):  # It takes the umask's place, and says more than a mode can.
            self._mode, self._is_shared = 0o777, False

    def write(self, path: Path, content: bytes) -> None:
        with open(path, "wb", opener=partial(open_entry, mode=self._mode & 0o666)) as file:
            self._grant(file.fileno(), 0o666)
            file.write(content)

    def make_topic(self, folder: Path) -> None:
        """It appears with its permissions, and with a file in it, since a rename replaces an empty folder."""
        if folder.is_dir():
            return
        _make_private(folder.parent)
        draft = folder.with_name(f"{secrets.token_hex(8)}.draft")
        try:
            draft.mkdir(self._mode)
            self.write(draft / LOCK, b"")
            self.adopt(draft)
            draft.rename(folder)
        except OSError:
            shutil.rmtree(draft, ignore_errors=True)
            if not folder.is_dir():
                raise

    def adopt(self, path: Path) -> None:
        """For what was made under the umask."""
        descriptor = open_entry(path, os.O_RDONLY)
        try:
            self._grant(descriptor, 0o777 if os.path.isdir(descriptor) else 0o666)
        finally:
            os.close(descriptor)

    def _grant(self, descriptor: int, most: int) -> None:
        if not self._is_shared:
            return
        mode = self._mode
        try:
            os.fchown(descriptor, *self._owners)
        except OSError:  # We are not in that group.
            mode = self._mode_without_group
        with suppress(PermissionError):  # Another user made it, or the file system has no permissions.
            os.fchmod(descriptor, mode & most)


def _make_private(root: Path) -> None:
    root.mkdir(mode=0o700, parents=True, exist_ok=True)


def _acl(folder: Path, kind: str) -> dict[int, int]:
    """Rights by the kind of entry. Empty if the folder has no such ACL."""
    with suppress(OSError, AttributeError):  # Only Linux has the call.
        entries = os.getxattr(folder, f"system.posix_acl_{kind}")[4:]
        return {tag: rights for tag, rights, _ in struct.iter_unpack("<HHI", entries)}
    return {}
