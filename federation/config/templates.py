"""The text of new party files, with comments for the people who will edit them."""

from collections.abc import Mapping
from typing import Any
from urllib.parse import quote

import yaml

from federation.config.sources import BASE, literal
from federation.party import Party
from federation.wire.keys import PublicKey

SHARED_FILE = "federation.yaml"

_SHARED = """\
# What all parties agree on. Each keeps an identical copy. It holds no secret.

# Keeps jobs apart: a name and tag carry one value per session.
{session}
# Everyone in the job, each with the public half of its key.
{parties}
# No message on the broker is larger.
max_message_size: 1MiB
"""

_OWN = """\
# One party's own settings. Paths are relative to this file. Check it with `fedbus doctor`.
{base}{party}
# Never share this file: `fedbus keygen --show` prints the half that others need.
{private_key}
# Received values wait here, beside the audit log.
state_dir: state

{broker}
# How long to wait for a peer that never came, a peer that went silent, and our own broker.
# timeouts: {{join: 10m, peer: 2m, broker: 5m}}

# The most disk that received values may take.
# staging: {{limit: 20GiB}}

# Classes of your own that peers may send.
# serialization: {{allow: [mypackage.Update]}}
"""

_NO_BROKER = """\
# With no broker, parties on one machine meet on the embedded bus.
# broker:
#   url: amqp://fed:${MQ_PASSWORD}@localhost:5672
"""

_CA = """\
  # Behind a proxy that inspects TLS, name its authority instead.
  tls: {{ca: ./{ca}}}
"""


def file_stem(party: Party) -> str:
    return quote(f"{party.role}-{party.party_id}", safe="")


def shared_file_text(session: str, keys: Mapping[Party, PublicKey]) -> str:
    members = [
        {"role": literal(party.role), "id": literal(party.party_id), "public_key": str(key)}
        for party, key in keys.items()
    ]
    return _SHARED.format(session=_setting("session", literal(session)), parties=_setting("parties", members))


def own_file_text(party: Party, broker_url: str | None, ca: str | None = None) -> str:
    """A `${VAR}` in `broker_url` stays a variable."""
    broker = _NO_BROKER if broker_url is None else _setting("broker", {"url": broker_url})
    if ca:
        broker += _CA.format(ca=ca)
    return _OWN.format(
        base=_setting(BASE, SHARED_FILE),
        party=_setting("party", literal(str(party))),
        private_key=_setting("private_key", f"./{file_stem(party)}.key"),
        broker=broker,
    )


def _setting(key: str, value: Any) -> str:
    return yaml.safe_dump({key: value}, sort_keys=False, allow_unicode=True)
