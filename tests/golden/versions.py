"""The version of each stored format, as this code writes it."""

import tomllib

from federation.audit import entries
from federation.config import schema
from federation.integrations.flower.messages import Welcome
from federation.relay import ledger, sessions
from federation.staging import journal
from federation.sums import messages
from federation.wire import envelope, keys
from tests.golden import FOLDER

RELEASE = tomllib.loads((FOLDER.parents[1] / "pyproject.toml").read_text())["project"]["version"].rpartition(".")[0]
SAMPLES = FOLDER / f"release-{RELEASE}"
VERSIONS = {
    "audit log": entries.VERSION,
    "Flower": Welcome("", "", [], 0, [], 0).version,
    "key": keys.VERSION,
    "message": envelope.VERSION,
    "party file": schema.VERSION,
    "relay's lease": sessions.VERSION,
    "relay's ledger": ledger.VERSION,
    "staging": journal.VERSION,
    "sum": messages.VERSION,
}
