"""What the faults have done so far, which may excuse an error."""

import math
import re
from collections import defaultdict

from federation import Party
from tests.simulation.job import NEWS_BYTES, TIMEOUTS
from tests.simulation.scene import Scene
from tests.simulation.site import Site

_RECONNECTING_SECONDS = 4.0


class Excuses:
    def __init__(self, scene: Scene) -> None:
        self._scene = scene
        self.may_reorder = False
        """Whether messages can overtake each other."""
        self.has_damaged_values: set[Site] = set()
        self.line_troubled_until: defaultdict[Party, float] = defaultdict(float)
        self.interfered_at: defaultdict[frozenset[str], float] = defaultdict(float)
        self.replaced: set[Site] = set()
        self.lost_power: set[Site] = set()
        """Under the default durability, so that their last records may be gone."""
        self.short_of_disk: set[Site] = set()
        self._apart: set[frozenset[Party]] = set()
        self._forfeited_news: set[str] = set()
        self.keys_changed_at = -math.inf

    @property
    def _now(self) -> float:
        return self._scene.scheduler.now

    def note_removal(self, owner: Party, member: Party, seconds: float) -> None:
        self._apart.add(frozenset([owner, member]))
        pair = frozenset([str(owner), str(member)])
        self.interfered_at[pair] = max(self.interfered_at[pair], self._now + seconds + TIMEOUTS.peer)

    def were_apart(self, one: Party, other: Party) -> bool:
        return frozenset([one, other]) in self._apart

    def note_new_keys(self) -> None:
        """The runbook's wait for receipts is skipped, so messages under a retired key are lost."""
        self.keys_changed_at = self._now

    def on_log(self, line: str) -> None:
        self._forfeited_news.update(re.findall(r"forfeited the value \[peer (\S+), name 'news'", line))

    def could_keep_news(self, follower: Site) -> bool:
        publisher = self._scene.sites[0]
        has_suffered = publisher in self.replaced | self.lost_power | self.short_of_disk or self._scene.is_unsound
        has_room = publisher.smallest_limit > 5 * NEWS_BYTES and str(follower.party) not in self._forfeited_news
        return has_room and not (has_suffered or self.were_apart(publisher.party, follower.party))

    def note_line_trouble(self, site: Site, seconds: float) -> None:
        until = self._now + seconds + _RECONNECTING_SECONDS
        self.line_troubled_until[site.party] = max(self.line_troubled_until[site.party], until)

    def were_lines_sound(self, since: float) -> bool:
        return all(until < since for until in self.line_troubled_until.values())

    def note_interference(self, sender: str, reader: Party) -> None:
        pair = frozenset([sender, str(reader)])
        self.interfered_at[pair] = max(self.interfered_at[pair], self._now)
