"""The steps of which a longer call is built, such as a sum: transfers, and records that outlast a restart."""

import math
from collections.abc import Iterable
from typing import Any

from federation.codec.contents import Contents
from federation.codec.values import decode_own
from federation.config import Config
from federation.party import Party
from federation.protocol import notes
from federation.protocol.rows import Received, ReceiveState, add_checksum, space_for
from federation.protocol.views import Presence
from federation.runtime.calls import Call
from federation.runtime.download import Awaited, Fetched
from federation.runtime.driver import Driver
from federation.runtime.egress import Permit
from federation.runtime.lifetime import Lifetime
from federation.runtime.system import System
from federation.runtime.upload import Upload
from federation.staging.checkpoints import write_own
from federation.staging.values import value_file
from federation.wire.frames import IfRepeated
from federation.wire.keyring import Keyring

Subject = tuple[str, ...]


class Dialogue:
    def __init__(self, life: Lifetime) -> None:
        self._life = life
        self.system: System = life.endpoint.driver.system

    @property
    def config(self) -> Config:
        return self._life.config

    @property
    def keyring(self) -> Keyring | None:
        return self._driver.keyring

    @property
    def run(self) -> str:
        return self._driver.run

    @property
    def _driver(self) -> Driver:
        """Ctrl-C may have replaced it."""
        self._life.check_usable()
        return self._life.endpoint.driver

    def check_open(self) -> None:
        self._driver.apply(self._driver.core.check_open)

    def incarnation_of(self, party: Party) -> bytes | None:
        return self._driver.apply(self._driver.core.incarnation_of, party)

    def has_closed(self, party: Party) -> bool:
        return self._driver.apply(self._driver.core.presence, [party])[party] is Presence.CLOSED

    # Transfers

    def check_egress(self, party: Party, name: str, tag: str, size: int, *, is_masked: bool) -> None:
        """`send` does not, since its names are not the user's."""
        if (rules := self.config.egress) is not None:
            for breach in Permit(rules, name, [party]).breaches(Contents(), size, is_masked=is_masked):
                self.note(notes.Refusal(str(party), name, tag, reason=breach.reason))
                self.commit()
                raise breach.error()

    def send(
        self, value: Any, name: str, tag: str, parties: list[Party], deadline: float = math.inf, *, stands: bool = False
    ) -> None:
        """The first value under a name and tag wins."""
        call = self._call(name, tag, deadline)
        Upload(self._life.endpoint.waiter, call, IfRepeated.YIELD).run(value, parties, stands=stands)

    def latest(self, name: str, party: Party, deadline: float) -> Any:
        call = self._call(name, "", deadline)
        return self._life.endpoint.downloads.fetch_latest(call, party).value

    def next(self, name: str, tag: str, awaited: Awaited, deadline: float) -> Fetched | None:
        """No later process can count on fetching it again."""
        call = self._call(name, tag, deadline)
        return self._life.endpoint.downloads.fetch_next(call, awaited)

    def unfetched(self, name: str) -> list[tuple[Party, str]]:
        return self._driver.apply(self._driver.core.unfetched, name)

    def omit(self, name: str, tag: str, parties: Iterable[Party]) -> None:
        """Their values are not going to be fetched."""
        self._driver.apply(self._driver.core.omit, [(str(party), name, tag) for party in parties])

    def forget(self, sender: Party, name: str) -> None:
        self._driver.apply(self._driver.core.forget, sender, name)

    # Records

    def note(self, note: notes.Note) -> None:
        self._driver.apply(self._driver.core.note, note)

    def remember(self, subject: Subject, content: bytes) -> None:
        self._driver.apply(self._driver.core.remember, subject, content)

    def recall(self, subject: Subject) -> tuple[bytes, bool] | None:
        """With whether this process wrote it."""
        return self._driver.apply(self._driver.core.recall, subject)

    def commit(self, *, syncs: bool = False) -> None:
        """With `syncs`, the records so far outlast a power cut too."""
        self.check_open()
        if not ((driver := self._driver).commit() and (not syncs or driver.sync())):
            raise driver.fault
        self._life.endpoint.waiter.dispatch()

    def keep(self, value: Any, name: str, tag: str) -> bool:
        """For as long as a fetched value is kept. False if staging has no room for it."""
        driver, me, attempt = self._driver, str(self.config.party), self.system.random_bytes(16)
        file = value_file(inbox := driver.area.values.inbox, me, attempt)
        syncs = self.config.resume and self.config.staging.fsync is not False
        size, crc = write_own(value, file, inbox, self.system.caller().pause, "a value to keep", syncs=syncs)
        facts: dict[str, Any] = {"space": space_for(size), "checksum": add_checksum(0, 1, crc)}
        row = Received(me, attempt, ReceiveState.FETCHED, name, tag, stride=size, extent=size, **facts)
        if not (has_room := driver.apply(driver.core.keep, row)):
            driver.area.values.remove([row])
        return has_room

    def kept(self, name: str, tag: str) -> Any:
        """None if it was released."""
        row = self._driver.apply(self._driver.core.kept, (str(self.config.party), name, tag))
        return decode_own(self._driver.area.values.open(row).writable) if row else None

    def _call(self, name: str, tag: str, deadline: float) -> Call:
        self._life.check_usable()
        return Call(self.system.now(), name, tag, deadline, is_inner=True)
