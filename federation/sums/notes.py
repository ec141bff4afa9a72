"""What the audit log is told of a sum. `audit.entries` says what the fields mean."""

from federation.protocol.notes import Named


class Reveal(Named, frozen=True, kw_only=True):
    parties: list[str]


class Sum(Named, frozen=True, kw_only=True):
    parties: list[str]
    masked: bool
    reason: str | None = None
