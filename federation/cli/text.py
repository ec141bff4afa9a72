"""Facts as words for a terminal."""

import json

import click


def say(text: str, *, err: bool = False) -> None:
    click.echo(printable(text), err=err)


def say_json(facts: object) -> None:
    """In ASCII, so that this too holds no control characters."""
    click.echo(json.dumps(facts))


def printable(text: str) -> str:
    """One line with no control characters, since the text may be a peer's."""
    return "".join(char if char.isprintable() else repr(char)[1:-1] for char in text)


def size(count: float) -> str:
    for unit in ("bytes", "KiB", "MiB", "GiB"):
        if count < 1024:
            return f"{count:.{0 if unit == 'bytes' else 1}f} {unit}"
        count /= 1024
    return f"{count:.1f} TiB"


def duration(seconds: float) -> str:
    """In its two largest units."""
    whole = max(0, round(seconds))
    for large, small, units in (86400, 3600, "d h"), (3600, 60, "h min"), (60, 1, "min s"):
        if whole >= large:
            counts = whole // large, whole % large // small
            return " ".join(f"{count} {unit}" for count, unit in zip(counts, units.split(), strict=True) if count)
    return f"{whole} s"
