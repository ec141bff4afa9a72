"""Parties for a test or a notebook, in one process and on a bus of their own."""

import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

from federation.arguments import as_text
from federation.config import load_config
from federation.config.key_file import create_key_file, read_key_file
from federation.config.sources import literal
from federation.connection import Federation
from federation.errors import ConfigError
from federation.party import as_party
from federation.runs.joined import JoinedFederation, entrance_for

__all__ = ["parties"]


@contextmanager
def parties(*names: str, join: bool = False, **settings: Any) -> Iterator[tuple[Federation, ...]]:
    """A connection for each name, such as `"guest:9999"`. A name that is only a role gets its position as its id.

    `settings` are top-level keys of a party file, and hold for every party. Nothing is left when the block ends. With
    `join`, they are in one run, which the first leads.
    """
    if not names:
        raise ConfigError('name the parties, as in parties("guest", "host")')
    texts = [name if hasattr(name, "role") else as_text(name, "name of a party") for name in names]
    everyone = [as_party(text if ":" in str(text) else f"{text}:{place}") for place, text in enumerate(texts)]
    with tempfile.TemporaryDirectory(prefix="fedbus-testing-") as scratch, ExitStack() as stack:
        key_files, members = [Path(scratch, f"{place}.key") for place in range(len(everyone))], []
        for party, file in zip(everyone, key_files, strict=True):
            create_key_file(file)
            public_key = str(read_key_file(file).public)
            members.append({"role": literal(party.role), "id": literal(party.party_id), "public_key": public_key})
        shared = {
            "session": "testing",
            "parties": members,
            "state_dir": Path(scratch, "state"),
            "broker": {"url": Path(scratch, "bus").as_uri()},
        }
        configs = [
            load_config({**shared, "party": literal(str(party)), "private_key": file}, **settings)
            for party, file in zip(everyone, key_files, strict=True)
        ]
        opened = (JoinedFederation(each, entrance_for(each)) if join else Federation(each) for each in configs)
        yield tuple(map(stack.enter_context, opened))
