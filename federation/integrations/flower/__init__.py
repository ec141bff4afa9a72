"""Runs an unchanged Flower app over a party file.

`app` reads its `pyproject.toml`, and `server` and `client` play the two parts. `grid` is the server's way to the
clients, with an `exchange` for each message, and `requests` is a client's queue. `messages` is what travels, and
`party_file` takes changes of members and keys. `state` outlasts a restart, and `migration` opens that of release 0.2.
"""

import os

os.environ.setdefault("FLWR_TELEMETRY_ENABLED", "0")  # Flower reads it when it is imported.
