"""What a backend is told when it connects. Each backend reads the settings that concern it."""

import ssl
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from ipaddress import ip_address
from pathlib import Path
from urllib.parse import unquote, urlsplit


@dataclass(frozen=True)
class Topic:
    name: str
    """Up to 100 characters from `a-z`, `0-9`, `-` and `_`."""
    site: str = ""
    """Where its reader is, when each site runs a broker of its own."""
    is_occasional: bool = False
    """Whether it is mostly absent. A link to it should not create it."""


@dataclass(frozen=True, kw_only=True)
class Tls:
    """Applies to every URL whose scheme asks for TLS, the admin API's too."""

    ca: Path | None = None
    """Trusted instead of the system's authorities."""
    cert: Path | None = None
    key: Path | None = None
    verify_hostname: bool = True

    def context(self) -> ssl.SSLContext:
        """Every connection takes its context from here, so that each Python trusts the same certificates."""
        context = ssl.create_default_context(cafile=self.ca)
        # Python 3.13 sets both. The strict checks refuse an authority from plain `openssl req -x509`.
        context.verify_flags = context.verify_flags & ~ssl.VERIFY_X509_STRICT | ssl.VERIFY_X509_PARTIAL_CHAIN
        context.check_hostname = self.verify_hostname
        if self.cert:
            context.load_cert_chain(self.cert, self.key, password="")  # Never prompt on the terminal.
        return context


@dataclass(frozen=True, kw_only=True)
class Replication:
    """Each site has a broker. We talk to our own, which forwards to the others."""

    site: str
    owner: str
    """Names this party in this session, in the alphabet of topics. Parties of one site share its broker."""
    routes: Mapping[str, str] = field(repr=False)
    """By site: the URL at which our broker reaches that site's."""
    spare_routes: Mapping[str, Sequence[str]] = field(default_factory=dict, repr=False)
    """By site: the URLs of the other nodes of its cluster."""
    far_topics: Sequence[Topic]
    """Every topic at another site that we may publish to."""
    manage_links: bool = True
    """False when an operator sets the links up, and we make no admin call that changes anything."""


@dataclass(frozen=True, kw_only=True)
class Identity:
    """Who we are, for a broker that knows parties by their keys."""

    session: str
    party: str
    sign: Callable[[bytes], Mapping[bytes, bytes]]
    """With each of our keys, by its hint, since the broker may list any one."""


@dataclass(frozen=True, kw_only=True)
class Settings:
    url: str = field(repr=False)
    """Of one node. The caller tries the others of a cluster."""
    admin_url: str | None = field(default=None, repr=False)
    tls: Tls = Tls()
    replication: Replication | None = None
    identity: Identity | None = None
    sync: bool = False
    """Whether the embedded bus confirms a kept message only once it would outlast a power cut."""
    prefetch: int = 32
    """Messages per topic that may be held in memory ahead of the handler."""
    heartbeat: float = 30
    """Seconds between checks that the broker is still there."""
    queue_type: str = "classic"
    exchange: str = ""
    """If given, an operator has made it and the queues, and we create and delete nothing."""
    tenant: str = "public"
    namespace: str = "default"
    cluster: str | None = None
    token: str | None = field(default=None, repr=False)
    token_file: Path | None = None
    """Read anew for each use, so that the token can be renewed."""
    options: Mapping[str, str] = field(default_factory=dict, repr=False)
    """Settings of an outside backend, passed through unread."""


def redact(url: str) -> str:
    """The URL without its credentials and query, fit for a log or an error."""
    parts = urlsplit(url)
    return f"{parts.scheme}://{parts.netloc.rpartition('@')[2]}{parts.path}"


def login_of(url: str) -> tuple[str, str] | None:
    parts = urlsplit(url)
    return (unquote(parts.username), unquote(parts.password or "")) if parts.username else None


def is_loopback(host: str) -> bool:
    try:
        return ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"
