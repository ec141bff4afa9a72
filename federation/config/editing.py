"""Changes the `parties` of a party file, and leaves its other lines and its comments as they are."""

import json
import os
import re
import shutil
import tempfile
from contextlib import suppress
from pathlib import Path
from typing import Any

import yaml

from federation.config.schema import Member, members_in
from federation.config.sources import literal, read_content, read_file
from federation.errors import ConfigError
from federation.party import Party
from federation.wire.keys import PublicKey

_NEWLINE = re.compile(r"\r\n|\n|\r")


def create(path: Path, text: str, *, is_secret: bool) -> None:
    """All or nothing, since half a file would be in the way of the next try. It replaces none."""
    descriptor = os.open(path, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600 if is_secret else 0o666)
    try:
        with open(descriptor, "w", encoding="utf-8") as file:
            file.write(text)
    except BaseException:
        path.unlink()
        raise


def rewrite(path: Path, content: bytes) -> None:
    """All or nothing. The file keeps its owner and mode, and a link to it stays a link."""
    path = path.resolve()
    with tempfile.TemporaryDirectory(prefix=".fedbus-", dir=path.parent) as scratch:
        with (new := Path(scratch, path.name)).open("wb") as file:
            file.write(content)
            file.flush()
            os.fsync(file.fileno())
        shutil.copymode(path, new)
        with suppress(PermissionError):
            os.chown(new, path.stat().st_uid, path.stat().st_gid)
        new.replace(path)


class PartyList:
    """The one that a party file has, or takes from its `_base_`. Each object makes one change."""

    def __init__(self, party_file: Path) -> None:
        tree = read_file(party_file)
        self._tree, self._members = tree, list(members_in(tree))
        self.path = Path(tree.value["parties"].origin)
        content = self.path.read_bytes()
        self._encoding = yaml.reader.Reader(content).encoding or "utf-8"
        self._text = content.decode(self._encoding)
        self._newline = (_NEWLINE.search(self._text) or ["\n"])[0]
        self._list: Any = _entries(yaml.compose(self._text, yaml.SafeLoader))["parties"][1]

    def add(self, party: Party, key: PublicKey | None) -> None:
        if any(member.party == party for member in self._members):
            raise ConfigError(f"{self.path} already lists {party}; `fedbus member key` changes its key")
        if not self._members:
            raise ConfigError(f"{self.path} lists no parties; write the first one by hand")
        if (key is None) != (self._members[0].public_key is None):
            problem = "have keys, so give this one's too" if key is None else "have no keys, so this one can have none"
            raise ConfigError(f"the parties in {self.path} {problem}")
        item = json.dumps(literal(str(party)), ensure_ascii=False)
        if key:
            fields = {"role": literal(party.role), "id": literal(party.party_id), "public_key": str(key)}
            item = yaml.safe_dump(fields, default_flow_style=True, sort_keys=False, width=1 << 20).strip()
        end = _end_of(self._list.value[-1])
        if self._list.flow_style:
            edit = end, end, f", {item}"
        else:
            end = self._line_end(end)
            edit = end, end, f"{self._newline}{' ' * self._list.start_mark.column}- {item}"
        self._save([edit], [*self._members, Member(party.role, party.party_id, key)])

    def remove(self, party: Party) -> Member:
        place, items = self._place_of(party), self._list.value
        own = self._tree.value.get("party")
        if len(items) == 1 or (own and own.value == str(party)):
            raise ConfigError(f"{party} cannot leave its own party file; the other parties remove it from theirs")
        start, end = items[place].start_mark.index, _end_of(items[place])
        if not self._list.flow_style:
            *_, before = _NEWLINE.finditer(self._text, 0, self._text.rindex("-", 0, start))
            start = before.start()
            end = self._line_end(end)
        elif place:
            start = self._text.index(",", _end_of(items[place - 1]))
        else:
            end = self._text.index(",", end) + 1
        self._save([(start, end, "")], self._members[:place] + self._members[place + 1 :])
        return self._members[place]

    def replace_key(self, party: Party, key: PublicKey) -> None:
        """The old one becomes a former key, with which old audit logs can still be checked."""
        old = self._members[place := self._place_of(party)]
        if old.public_key is None:
            raise ConfigError(f"the parties in {self.path} have no keys")
        former = tuple(each for each in (*old.former_keys, old.public_key) if each != key)
        item, listed = self._list.value[place], f"[{', '.join(map(str, former))}]"
        name, current = (entries := _entries(item))["public_key"]
        edits = [(current.start_mark.index, end := _end_of(current), str(key))]
        if "former_keys" in entries:
            label, keys = entries["former_keys"]
            edits.append((label.end_mark.index, _end_of(keys), f": {listed}"))
        elif former and item.flow_style:
            edits.append((end, end, f", former_keys: {listed}"))
        elif former:
            end = self._line_end(end)
            edits.append((end, end, f"{self._newline}{' ' * name.start_mark.column}former_keys: {listed}"))
        self._members[place] = Member(party.role, party.party_id, key, former)
        self._save(edits, self._members)

    def _place_of(self, party: Party) -> int:
        if party not in (parties := [member.party for member in self._members]):
            raise ConfigError(f"{self.path} does not list {party}")
        return parties.index(party)

    def _line_end(self, index: int) -> int:
        return found.start() if (found := _NEWLINE.search(self._text, index)) else len(self._text)

    def _save(self, edits: list[tuple[int, int, str]], members: list[Member]) -> None:
        keys = [member.public_key for member in members if member.public_key]
        if len(set(keys)) < len(keys):
            raise ConfigError(f"another party in {self.path} has that key")
        text = self._text
        for start, end, new in sorted(edits, reverse=True):
            text = text[:start] + new + text[end:]
        content, root = text.encode(self._encoding), self._tree.child("")
        with suppress(ConfigError):
            before, after = (read_content(each, root) for each in (self._text.encode(), content))
            is_rest_alike = before.value | {"parties": None} == after.value | {"parties": None}
            if is_rest_alike and list(members_in(after)) == members:
                return rewrite(self.path, content)
        raise ConfigError(f"{self.path} lists its parties in a way that this command cannot edit; do it by hand")


def _entries(mapping: Any) -> dict[str, tuple[yaml.Node, yaml.Node]]:
    return {key.value: (key, value) for key, value in mapping.value}


def _end_of(node: yaml.Node) -> int:
    """PyYAML lets a block end where the next begins, which is past any comments."""
    if isinstance(node, yaml.CollectionNode) and not node.flow_style:
        return _end_of(node.value[-1][1] if isinstance(node, yaml.MappingNode) else node.value[-1])
    return int(node.end_mark.index)
