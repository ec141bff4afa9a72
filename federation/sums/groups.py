"""Which of the parties that have come make the sum."""

from collections import defaultdict
from collections.abc import Mapping

from federation.errors import ConfigError, FederationError, PolicyError
from federation.party import Party

OTHER_LAYOUT = "its value has other keys, shapes or dtypes than the sum"
_UNEQUAL_LAYOUTS = "the sites' values differ in their keys, shapes or dtypes"


def willing(min_parties: Mapping[Party, int]) -> list[Party]:
    """The most sites that are each content with how many they are."""
    needs = sorted(min_parties.values())
    size = next((count for count in range(len(needs), 0, -1) if needs[count - 1] <= count), 0)
    return [party for party, least in min_parties.items() if least <= size]


def too_small(least: int) -> PolicyError:
    return PolicyError(
        f"its aggregation.min_parties asks for {least} sites besides the arbiter, and fewer are in the sum"
    )


class Groups:
    """The largest one whose values are alike wins. Among equals, that of the arbiter, or else of the first party."""

    def __init__(self, parties: list[Party], arbiter: Party, at_least: int) -> None:
        self._places = {party: (party != arbiter, place) for place, party in enumerate(parties)}
        self._arbiter, self._at_least = arbiter, at_least
        self._by_layout: defaultdict[bytes, dict[Party, int]] = defaultdict(dict)

    def add(self, party: Party, layout: bytes, min_parties: int = 0) -> None:
        self._by_layout[layout][party] = min_parties

    def chosen(self) -> tuple[bytes, list[Party]]:
        groups = [(layout, self._members(group)) for layout, group in self._by_layout.items()]
        ranked = (each for each in groups if each[1])
        return min(
            ranked, key=lambda each: (-len(each[1]), min(map(self._places.__getitem__, each[1]))), default=(b"", [])
        )

    def missing(self) -> int:
        """How many more must come, at the least."""
        if len(self.chosen()[1]) >= self._at_least:
            return 0
        return max(1, self._at_least - max(map(len, self._by_layout.values()), default=0))

    def left_out(self) -> dict[Party, FederationError]:
        layout, members = self.chosen()
        sizes = sorted(map(len, self._by_layout.values()))
        if self.missing() and len(sizes) > 1 and 2 * sizes[-1] <= len(self._places):  # Any of them may be the odd one.
            return {party: ConfigError(_UNEQUAL_LAYOUTS) for group in self._by_layout.values() for party in group}
        layout = layout or max(self._by_layout, key=lambda each: len(self._by_layout[each]), default=b"")
        group = self._by_layout.get(layout, {})
        # One that is too small for the arbiter as well is not at fault.
        unwilling = [party for party in group if party not in members] if len(group) >= self._at_least else []
        others = [party for each in self._by_layout.values() if each is not group for party in each]
        errors: dict[Party, FederationError] = {party: too_small(group[party]) for party in unwilling}
        return errors | {party: ConfigError(OTHER_LAYOUT) for party in others}

    def _members(self, group: dict[Party, int]) -> list[Party]:
        sites = willing({party: least for party, least in group.items() if party != self._arbiter})
        return sorted([*sites, *group.keys() & {self._arbiter}], key=lambda party: self._places[party][1])
