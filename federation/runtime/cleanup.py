"""Removes what a dead job left, without telling its peers anything."""

from contextlib import closing

from federation.config import Config
from federation.runtime.link import Link
from federation.runtime.system import System
from federation.staging.area import HeldArea


def remove_remains(config: Config) -> None:
    """Our topics with the messages in them, our links, and our staging. Raises `ConfigError` while the job runs."""
    with closing(HeldArea(config)) as area, closing(Link(config, System(), lambda *_: False)) as link:
        link.open()
        link.remove(links=True)
        area.destroy()
