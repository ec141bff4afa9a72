"""Runs an unchanged Flower app over a party file.

`app` reads its `pyproject.toml`, `server` and `client` play the two parts, and `grid` is the server's way to the
clients. `messages` is what travels, `state` is what outlasts a restart, and `migration` opens that of release 0.2.
"""

import os

os.environ.setdefault("FLWR_TELEMETRY_ENABLED", "0")  # Flower reads it when it is imported.
