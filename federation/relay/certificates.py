"""The relay's certificate: one that `fedbus init` makes, and any one as it is renewed."""

import datetime
import ssl
from contextlib import suppress
from ipaddress import ip_address
from pathlib import Path

from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec
from cryptography.x509.oid import ExtendedKeyUsageOID

from federation.errors import ConfigError

CERT_FILE, KEY_FILE = "relay.pem", "relay.key"

_VALID_DAYS = 3650
"""Parties trust this very certificate, so a new one means a new file for each of them."""


def make_certificate(host: str) -> tuple[str, str]:
    """It and its key. It signs itself and is no authority, so trusting it lets its holder pass for no other host."""
    key, now = ec.generate_private_key(ec.SECP256R1()), datetime.datetime.now(datetime.UTC)
    subject, day = x509.Name.from_rfc4514_string("CN=fedbus relay"), datetime.timedelta(days=1)
    name: x509.GeneralName = x509.DNSName(host.encode("idna").decode())
    with suppress(ValueError):
        name = x509.IPAddress(ip_address(host))
    builder = x509.CertificateBuilder(
        subject, subject, key.public_key(), x509.random_serial_number(), now - day, now + _VALID_DAYS * day
    )
    for extension in [
        x509.BasicConstraints(ca=False, path_length=None),
        x509.SubjectAlternativeName([name]),
        x509.ExtendedKeyUsage([ExtendedKeyUsageOID.SERVER_AUTH]),
        x509.SubjectKeyIdentifier.from_public_key(key.public_key()),
        x509.AuthorityKeyIdentifier.from_issuer_public_key(key.public_key()),
    ]:
        builder = builder.add_extension(extension, critical=isinstance(extension, x509.BasicConstraints))
    pem = serialization.Encoding.PEM
    secret = key.private_bytes(pem, serialization.PrivateFormat.PKCS8, serialization.NoEncryption())
    return builder.sign(key, hashes.SHA256()).public_bytes(pem).decode(), secret.decode()


class Certificate:
    def __init__(self, cert: Path, key: Path | None) -> None:
        self._cert, self._key, self._loaded = cert, key, list[bytes]()
        self.follow()

    def follow(self) -> None:
        """If it raises, the last good certificate stays in use."""
        try:
            if (content := [file.read_bytes() for file in (self._cert, self._key) if file]) != self._loaded:
                context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
                context.options |= ssl.OP_NO_RENEGOTIATION
                context.load_cert_chain(self._cert, self._key, password="")  # Never prompt on the terminal.
                self.context, self._loaded = context, content
        except ssl.SSLError as error:
            files = " and ".join(str(file) for file in (self._cert, self._key) if file)
            problem = (
                f"expected a certificate and its own key, in PEM and with no password ({error.reason or 'not PEM'})"
            )
            raise ConfigError(f"{files}: {problem}") from None
        except OSError as error:
            raise ConfigError(f"cannot read {error.filename}: {error.strerror}") from None
