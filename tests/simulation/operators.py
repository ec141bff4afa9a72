"""What the operators do to their party files: they remove members and list them again, and they rotate keys."""

import hashlib
import tempfile
from collections import defaultdict
from collections.abc import Callable
from dataclasses import replace
from functools import cache, partial
from pathlib import Path

from federation import Party
from federation.config import Config
from federation.config.schema import Member
from federation.wire.envelope import Envelopes
from federation.wire.keyring import Keyring, Succession
from federation.wire.keys import PrivateKey
from tests.simulation.job import ROGUE, SESSION, Job
from tests.simulation.site import Site

_OLD, _BOTH, _NEW = (0,), (0, 1), (1,)


@cache
def _folder() -> tempfile.TemporaryDirectory[str]:
    return tempfile.TemporaryDirectory()


@cache
def _key(party: Party, number: int) -> PrivateKey:
    return PrivateKey(hashlib.sha512(f"{party} {number}".encode()).digest())


@cache
def _key_file(party: Party, numbers: tuple[int, ...]) -> Path:
    file = Path(_folder().name, f"{party} {numbers}")
    file.write_text("\n".join(_key(party, number).reveal() for number in numbers))
    return file


@cache
def _succession(party: Party) -> Succession:
    return Succession.between(_key(party, 0), _key(party, 1))


class Operators:
    def __init__(self, job: Job) -> None:
        self._is_sealed, self._everyone = job.is_sealed, [*job.parties, ROGUE]
        self._held: dict[Party, tuple[int, ...]] = dict.fromkeys(job.parties, _OLD)
        """The keys in each party's key file."""
        self._retired: defaultdict[Party, set[Party]] = defaultdict(set)
        """By party, those whose new keys its file lists."""
        self.removed: defaultdict[Party, set[Party]] = defaultdict(set)

    def applied_to(self, config: Config) -> Config:
        """With the parties and keys that its owner's files now have."""
        owner = config.party
        members = [
            Member(each.role, each.party_id, _key(each, int(each in self._retired[owner])).public)
            for each in self._everyone
            if each not in self.removed[owner]
        ]
        if not self._is_sealed:
            return replace(config, parties=tuple(Member(each.role, each.id) for each in members))
        return replace(config, parties=tuple(members), private_key=_key_file(owner, self._held[owner]))

    def is_up_to_date(self, site: Site) -> bool:
        return site.process.is_dead or site.config == self.applied_to(site.config)

    def next_steps(self, sites: list[Site]) -> list[Callable[[], object]]:
        """Of the runbook's rotation. A party's step is over once its job has reloaded, or has stopped."""
        steps: list[Callable[[], object]] = []
        for site in sites if self._is_sealed else ():
            if (held := self._held[party := site.party]) == _OLD:
                steps.append(partial(self._held.__setitem__, party, _BOTH))
            elif held == _BOTH and self.is_up_to_date(site):
                behind = [each.party for each in sites if party not in self._retired[each.party]]
                steps += [partial(self._retired[each].add, party) for each in behind]
                if not behind and all(map(self.is_up_to_date, sites)):
                    steps.append(partial(self._held.__setitem__, party, _NEW))
        return steps

    def envelopes_of(self, party: Party, incarnation: bytes) -> Envelopes:
        """They open whatever the party is sent, under any keys."""
        own = [_key(party, number) for number in (_OLD if party == ROGUE else _BOTH)]
        listed = {each: _key(each, 0).public for each in self._everyone}
        keys = Keyring(party, own, listed, {str(each): [_succession(each)] for each in self._held})
        return Envelopes(SESSION, party, self._everyone, incarnation, keys if self._is_sealed else None)
