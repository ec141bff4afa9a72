"""What a job's runtime_conf says: who takes part, who we are, and which settings it overrides."""

import hashlib
import json
from collections.abc import Iterator

from federation.config import values
from federation.config.fate.reading import Section
from federation.config.sources import Node, literal
from federation.party import Party, as_party


def parties(job: Section) -> list[Party]:
    roles = job.require("role", Section)
    everyone: list[Party] = []
    for role, ids in roles.entries.items():
        for node in ids.value if isinstance(ids.value, list) else [ids]:
            if (party := _party(role, node)) in everyone:
                raise ids.error(f"{party} is listed twice")
            everyone.append(party)
    return everyone


def local_party(job: Section) -> Party:
    if (local := job.take("local", Section)) is None:
        raise job.node.child("local").error("is missing; add it, or name the party with --party ROLE:ID")
    role = local.require("role", values.text)
    return local.require("party_id", lambda node: _party(role, node))


def given_party(party: object) -> Party:
    """Also takes FATE 1.x's `Party` object and FATE 2.x's `(role, id)` pair."""
    if hasattr(party, "role") and hasattr(party, "party_id"):
        return Party(party.role, party.party_id)
    if isinstance(party, tuple | list) and len(party) == 2:
        return Party(*party)
    return as_party(party)


def default_session(everyone: list[Party]) -> str:
    """From the parties alone, since FATE gives each party a different copy of the rest."""
    return f"fate-{hashlib.sha256(json.dumps(sorted(map(str, everyone))).encode()).hexdigest()[:12]}"


def overrides(job: Section, engine: str) -> Section:
    parameters, key = job.section("job_parameters"), f"{engine}_run"
    return parameters.section("common").section(key).overridden_by(parameters.section(key))


def overrides_by_role(job: Section, engine: str) -> Iterator[Node]:
    for node in job.section("job_parameters").section("role").unused():
        if f"{engine}_run" in node.key.split("."):
            yield node


def _party(role: str, party_id: Node) -> Party:
    if isinstance(party_id.value, float | bool):
        raise party_id.error(f"expected an id as a whole number or text, not {party_id.value}")
    return values.party(party_id.child("", literal(f"{role}:{party_id.text()}")))
