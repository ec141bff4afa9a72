"""The run that the server leads, and each party's checkpoint in it."""

from collections.abc import Iterator
from contextlib import contextmanager

from federation.config import Config
from federation.integrations.flower import migration
from federation.integrations.flower.messages import Checkpoint, as_value, from_value
from federation.integrations.flower.party_file import PartyFile
from federation.party import Party
from federation.runs.joined import JoinedFederation, entrance_for


@contextmanager
def join(file: PartyFile, server: Party, *, fresh: bool) -> Iterator[JoinedFederation]:
    entrance = entrance_for(config := file.config, server, fresh)
    migration.set_aside(config, starts_over=fresh and server == config.party)
    with JoinedFederation(config, entrance, read=lambda: file.config) as fed, file.followed_by(fed):
        yield fed


def restore(fed: JoinedFederation, config: Config) -> Checkpoint:
    with migration.taking_over(config) as old:
        if old and fed.state is None:
            save(fed, old)
    return from_value(fed.state or {}, Checkpoint)


def save(fed: JoinedFederation, checkpoint: Checkpoint) -> None:
    fed.save(as_value(checkpoint))
