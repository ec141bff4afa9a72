"""Writes the samples of the release that pyproject.toml names. Its folder must not exist."""

import json

from tests.golden import make_extras, make_relay, make_run, make_small, make_standing, make_sum, make_transfers
from tests.golden.versions import SAMPLES, VERSIONS

LEFT_BY_PROCESSES = "bell", "lock", "*.lock", "held", "status.json", ".gitignore"

SAMPLES.mkdir()
for module in make_extras, make_relay, make_run, make_small, make_standing, make_sum, make_transfers:
    module.make(SAMPLES / module.__name__.rpartition("make_")[2])
for pattern in LEFT_BY_PROCESSES:
    for file in SAMPLES.rglob(pattern):
        file.unlink()
(SAMPLES / "versions.json").write_text(json.dumps(VERSIONS, indent=2) + "\n")
