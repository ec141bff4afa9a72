"""How a transfer is named to people.

A call of several transfers gives them names and tags of its own making. It registers a function here that leads back to
those of its caller, so that errors, logs and `fedbus status` need not know the call.
"""

from collections.abc import Callable
from typing import NamedTuple

SHOWN_CHARS = 80


class Caption(NamedTuple):
    name: str | None
    tag: str | None
    step: str = ""
    """What the transfer is within a longer call, as a phrase that can follow "waiting for"."""

    def __str__(self) -> str:
        return f"{self.name!r:.{SHOWN_CHARS}}, tag {self.tag!r:.{SHOWN_CHARS}}" + (f" ({self.step})" * bool(self.step))

    def in_brief(self) -> str:
        """For a list."""
        tag = "any tag" if self.tag is None else f"{self.tag!r:.{SHOWN_CHARS}}"
        return f"({', '.join(filter(None, [f'{self.name!r:.{SHOWN_CHARS}}', tag, self.step]))})"


Captioner = Callable[[str, str | None], Caption | None]
"""It gets whatever a peer has sent, and gives None for what is not of its making."""
_captioners: list[Captioner] = []


def register(captioner: Captioner) -> Captioner:
    _captioners.append(captioner)
    return captioner


def caption(name: str | None, tag: str | None) -> Caption:
    found = (each(name, tag) for each in _captioners) if isinstance(name, str) else ()
    return next(filter(None, found), Caption(name, tag))
