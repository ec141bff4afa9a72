"""What a party file holds. docs/party-file.md describes each key."""

import os
import re
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Annotated, Any

from federation.codec.presets import PRESETS
from federation.config import values
from federation.config.broker import Broker, check_broker, default_state_dir
from federation.config.sources import Node, merge, read_file, read_mapping
from federation.errors import ConfigError
from federation.party import Party
from federation.wire.keys import PublicKey

ConfigSource = str | os.PathLike[str] | Mapping[str, Any]

VERSION = 1
KIB, MIB, GIB = 1 << 10, 1 << 20, 1 << 30


def _key_path(node: Node) -> Path:
    if node.text().startswith("fedbus-private-") and len(node.text()) > 100:
        raise node.error("expected the path of a key file, not the key itself")
    return values.path(node)


def _public_key(node: Node) -> PublicKey:
    text = node.text()
    try:
        return PublicKey.parse(text)
    except ConfigError as error:
        raise node.error(str(error)) from None


@dataclass(frozen=True)
class Member:
    role: Annotated[str, values.text]
    id: Annotated[str, values.text]
    public_key: Annotated[PublicKey | None, _public_key] = None

    @property
    def party(self) -> Party:
        return Party(self.role, self.id)


def _member(node: Node) -> Member:
    if not isinstance(node.value, dict):
        party = values.party(node)
        return Member(party.role, party.party_id)
    if len(node.value) == 1 and not {"role", "id"} & node.value.keys():
        raise node.error("write role:id with no space after the colon, as in guest:9999")
    member = values.section(Member)(node)
    values.party(node.child("", f"{member.role}:{member.id}"))
    return member


def _party(node: Node) -> Party:
    return _member(node).party


def _entry_text(node: Node) -> str:
    """YAML reads `preset: sklearn` as a mapping."""
    if isinstance(node.value, dict) and list(node.value) == ["preset"]:
        return f"preset:{node.value['preset'].text()}"
    return node.text()


def _class_name(node: Node) -> str:
    if (name := _entry_text(node)).startswith("preset:"):
        if name not in PRESETS:
            raise node.error(f"there is no {name}; the presets are {', '.join(PRESETS)}")
    elif not re.fullmatch(r"\w+(\.\w+)+", name):
        raise node.error(f"expected an exact name such as mypackage.Update, not {name!r}")
    return name


@dataclass(frozen=True)
class Serialization:
    allow: Annotated[tuple[str, ...], values.list_of(_class_name)] = ()
    trust_code_from: Annotated[tuple[Party, ...], values.list_of(_party)] = ()


@dataclass(frozen=True)
class Timeouts:
    join: Annotated[float, values.duration] = 600
    peer: Annotated[float, values.duration] = 120
    broker: Annotated[float, values.duration] = 300
    connect: Annotated[float, values.duration_or_zero] = 0


@dataclass(frozen=True)
class Staging:
    limit: Annotated[int, values.size(at_least=4 * KIB)] = 20 * GIB
    backlog: Annotated[int, values.size(at_least=0)] = 20 * GIB
    keep_tags: Annotated[int, values.count] = 2
    fsync: Annotated[bool, values.boolean] = False


@dataclass(frozen=True)
class Config:
    session: Annotated[str, values.text]
    party: Annotated[Party, _party]
    parties: Annotated[tuple[Member, ...], values.list_of(_member)]
    version: Annotated[int, values.count] = VERSION
    private_key: Annotated[Path | None, _key_path] = None
    audit: Annotated[bool, values.boolean] = True
    max_message_size: Annotated[int, values.size(at_least=4 * KIB)] = MIB
    state_dir: Annotated[Path, values.path] = field(default_factory=default_state_dir)
    broker: Annotated[Broker, values.section(Broker)] = field(default_factory=Broker)
    serialization: Annotated[Serialization, values.section(Serialization)] = Serialization()
    timeouts: Annotated[Timeouts, values.section(Timeouts)] = Timeouts()
    staging: Annotated[Staging, values.section(Staging)] = Staging()
    window: Annotated[int, values.size(at_least=4 * KIB)] = 256 * MIB
    compress: Annotated[bool, values.boolean] = True
    resume: Annotated[bool, values.boolean] = False

    @cached_property
    def everyone(self) -> list[Party]:
        return [member.party for member in self.parties]

    @cached_property
    def public_keys(self) -> dict[Party, PublicKey]:
        return {member.party: member.public_key for member in self.parties if member.public_key}


def load_config(source: ConfigSource, **overrides: Any) -> Config:
    tree = read_mapping(source, "the configuration") if isinstance(source, Mapping) else read_file(Path(source))
    tree = Node(merge(tree, read_mapping(overrides, "the overrides")).value, tree.origin, tree.folder)
    keys: dict[str, Node] = tree.value
    # Checked first, since a newer file's keys would otherwise be reported as misspelt.
    if "version" in keys and values.count(keys["version"]) > VERSION:
        raise keys["version"].error(f"this fedbus reads party files up to version {VERSION}; upgrade it")
    config = values.section(Config)(tree)
    _check_parties(config, keys)
    _check_keys(config, tree)
    check_broker(config.broker, keys.get("broker", tree), config.party, config.everyone)
    return config


def _check_parties(config: Config, keys: dict[str, Node]) -> None:
    everyone = config.everyone
    for party, times in Counter(everyone).items():
        if times > 1:
            raise keys["parties"].error(f"{party} is listed twice")
    for key, parties in [("party", [config.party]), ("serialization", config.serialization.trust_code_from)]:
        for party in parties:
            if party not in everyone:
                raise keys[key].error(f"{party} is not among the parties: {', '.join(map(str, everyone))}")


def _check_keys(config: Config, tree: Node) -> None:
    if not (config.public_keys or config.private_key):
        return
    if keyless := [str(party) for party in config.everyone if party not in config.public_keys]:
        raise tree.value["parties"].error(f"keys are for all parties or none; no public_key for {', '.join(keyless)}")
    if config.private_key is None:
        raise tree.child("private_key").error("is required, since the parties have public keys")


def load_public_keys(path: Path) -> dict[str, str]:
    """From a file that need hold nothing but `parties`."""
    tree = read_file(path)
    members = values.list_of(_member)(tree.value.get("parties", tree.child("parties")))
    return {str(member.party): str(member.public_key) for member in members if member.public_key}
