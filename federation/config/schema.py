"""What a party file holds. docs/party-file.md describes each key."""

import os
import re
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Annotated, Any

from federation.codec.presets import PRESETS
from federation.config import values
from federation.config.broker import Broker, check_broker, default_state_dir
from federation.config.egress import Patterns, Rule, receiver
from federation.config.sources import BASE, Node, merge, read_file, read_mapping
from federation.errors import ConfigError
from federation.party import Party
from federation.wire.keys import PublicKey

ConfigSource = str | os.PathLike[str] | Mapping[str, Any]

VERSION = 3
"""Each version only adds keys, which are also taken in a file that states an earlier one."""
KIB, MIB, GIB = 1 << 10, 1 << 20, 1 << 30

_GUARDED = "egress", "aggregation", "audit", "party", "parties", "private_key", "state_dir"
"""A change to any of these could loosen `egress`, or hide the audit log."""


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
    former_keys: Annotated[tuple[PublicKey, ...], values.one_or_more(_public_key)] = ()
    """Only for checking audit logs."""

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
    send_code_to: Annotated[Patterns, values.list_of(receiver)] = ()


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
    fsync: Annotated[bool | None, values.boolean] = None
    """None syncs in groups, ahead of each receipt."""
    keep_for: Annotated[float | None, values.duration_or_zero] = None


def _group_size(node: Node) -> int:
    if not (size := values.count(node)):
        raise node.error("expected a whole number, 1 or more")
    return size


@dataclass(frozen=True)
class Aggregation:
    min_parties: Annotated[int, _group_size] = 2


@dataclass(frozen=True)
class Config:
    session: Annotated[str, values.text]
    party: Annotated[Party, _party]
    parties: Annotated[tuple[Member, ...], values.list_of(_member)]
    version: Annotated[int, values.count] = VERSION
    private_key: Annotated[Path | None, _key_path] = None
    unsealed: Annotated[bool, values.boolean] = False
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
    aggregation: Annotated[Aggregation, values.section(Aggregation)] = Aggregation()
    egress: Annotated[tuple[Rule, ...] | None, values.list_of(values.section(Rule))] = None

    @cached_property
    def everyone(self) -> list[Party]:
        return [member.party for member in self.parties]

    @cached_property
    def public_keys(self) -> dict[Party, PublicKey]:
        return {member.party: member.public_key for member in self.parties if member.public_key}

    @cached_property
    def public_columns(self) -> frozenset[str]:
        """Those that `egress` spells out. Their names are no secret, so the audit log may show them."""
        return frozenset(name for rule in self.egress or () for name in rule.columns or () if "*" not in name)

    @property
    def is_exposed(self) -> bool:
        """Whether a broker that others may run could read and forge our messages."""
        return not self.public_keys and self.broker.scheme != "file"


def load_config(source: ConfigSource, **overrides: Any) -> Config:
    given, changes = _read(source), read_mapping(overrides, "the overrides")
    config = _parse(tree := Node(merge(given, changes).value, given.origin, given.folder))
    files = [source.get(BASE) if isinstance(source, Mapping) else source, overrides.get(BASE)]
    if overrides or isinstance(source, Mapping):
        for file in filter(None, files):
            _check_guarded(config, tree, given if file is source else read_mapping({BASE: file}, ""))
    return config


def _read(source: ConfigSource) -> Node:
    return read_mapping(source, "the configuration") if isinstance(source, Mapping) else read_file(Path(source))


def _check_guarded(config: Config, tree: Node, file: Node) -> None:
    """Where an operator's file has `egress`, a program may repeat what it says, and not change it."""
    if "egress" in file.value:
        operators = {key: file.child(key) for key in ("aggregation", "audit", "state_dir")}
        operators |= {key: file.value[key] for key in _GUARDED if key in file.value}
        intended = _parse(replace(tree, value=tree.value | operators))
        for key in operators:
            if getattr(config, key) != getattr(intended, key) and not (key == "audit" and config.audit):
                raise tree.value[key].error(f"cannot be overridden, since {file.value['egress'].origin} has egress")


def _parse(tree: Node) -> Config:
    keys: dict[str, Node] = tree.value
    # Checked first, since a newer file's keys would otherwise be reported as misspelt.
    if "version" in keys and values.count(keys["version"]) > VERSION:
        raise keys["version"].error(f"this fedbus reads party files up to version {VERSION}; upgrade it")
    config = values.section(Config)(tree)
    if "egress" in keys and config.egress is None:  # As when its last rule was commented out.
        config = replace(config, egress=())
    if config.aggregation.min_parties == 1 and any(rule.masked for rule in config.egress or ()):
        raise keys["aggregation"].error("a sum of one site hides nothing, and egress has a rule with `masked`")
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
        if config.broker.is_relay:
            problem = "a relay knows each party by its key; `fedbus init` writes party files that have them"
            raise tree.value["parties"].error(problem)
        return
    if keyless := [str(party) for party in config.everyone if party not in config.public_keys]:
        raise tree.value["parties"].error(f"keys are for all parties or none; no public_key for {', '.join(keyless)}")
    if config.private_key is None:
        raise tree.child("private_key").error("is required, since the parties have public keys")


def members_in(tree: Node) -> tuple[Member, ...]:
    return values.list_of(_member)(tree.value.get("parties", tree.child("parties")))


def load_public_keys(path: Path) -> dict[str, list[PublicKey]]:
    """Each party's, with its former ones, from a file that need hold nothing but `parties`."""
    members = members_in(read_file(path))
    return {str(member.party): [member.public_key, *member.former_keys] for member in members if member.public_key}


def with_reloaded(config: Config, fresh: Config) -> Config:
    """What a running connection takes from a party file that was read again."""
    if (fresh.session, fresh.party) != (config.session, config.party):
        raise ConfigError(f"the party file is now for {fresh.party} in session {fresh.session!r}; connect again")
    if bool(fresh.public_keys) != bool(config.public_keys):
        raise ConfigError("keys cannot be turned on or off in a running session; connect again")
    if fresh.egress is not None and fresh.audit and not config.audit:
        raise ConfigError("the party file now has egress, and this connection keeps no audit log; connect again")
    broker = replace(config.broker, routes={**config.broker.routes, **fresh.broker.routes})
    config = replace(config, broker=broker, staging=replace(config.staging, keep_for=fresh.staging.keep_for))
    config = replace(config, egress=fresh.egress, aggregation=fresh.aggregation)
    return replace(config, parties=fresh.parties, private_key=fresh.private_key)
