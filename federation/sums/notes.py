"""What the audit log is told of a sum. `audit.entries` says what the fields mean."""

from federation.protocol.notes import Named


class Reveal(Named, frozen=True, kw_only=True):
    """At a site, before it helps to unmask a sum of the `parties` that the sites have signed for."""

    parties: list[str]


class Sum(Named, frozen=True, kw_only=True):
    """On both sides, when a sum ends. It has a `reason` if the sum failed, or left us out."""

    parties: list[str]
    masked: bool
    reason: str | None = None
