"""A throwaway certificate authority."""

import datetime
from collections.abc import Sequence
from pathlib import Path

from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import rsa


class Authority:
    def __init__(self, folder: Path) -> None:
        folder.mkdir(parents=True, exist_ok=True)
        self._folder, self._key = folder, _new_key()
        self._name = x509.Name.from_rfc4514_string(f"CN=test authority {folder.name}")
        usage = x509.KeyUsage(False, False, False, False, False, True, True, False, False)
        self.ca = self._sign("ca", self._name, self._key, x509.BasicConstraints(ca=True, path_length=0), usage)

    def issue(self, name: str, hosts: Sequence[str] = ("localhost",)) -> tuple[Path, Path]:
        """A certificate and its key, for a server or a client. It names these hosts, and not 127.0.0.1."""
        key = _new_key()
        names = x509.SubjectAlternativeName(map(x509.DNSName, hosts))
        return self._sign(name, x509.Name.from_rfc4514_string(f"CN={name}"), key, names), self._save(name, key)

    def key_file(self) -> Path:
        """For a program that signs in this authority's name."""
        return self._save("ca", self._key)

    def _save(self, name: str, key: rsa.RSAPrivateKey) -> Path:
        (file := self._folder / f"{name}.key").write_bytes(
            key.private_bytes(
                serialization.Encoding.PEM, serialization.PrivateFormat.PKCS8, serialization.NoEncryption()
            )
        )
        return file

    def _sign(self, name: str, subject: x509.Name, key: rsa.RSAPrivateKey, *extensions: x509.ExtensionType) -> Path:
        now, day = datetime.datetime.now(datetime.UTC), datetime.timedelta(days=1)
        builder = x509.CertificateBuilder(
            self._name, subject, key.public_key(), x509.random_serial_number(), now - day, now + day
        )
        identifiers = [
            x509.SubjectKeyIdentifier.from_public_key(key.public_key()),
            x509.AuthorityKeyIdentifier.from_issuer_public_key(self._key.public_key()),
        ]
        for extension in [*extensions, *identifiers]:
            builder = builder.add_extension(extension, critical=isinstance(extension, x509.BasicConstraints))
        file = self._folder / f"{name}.pem"
        file.write_bytes(builder.sign(self._key, hashes.SHA256()).public_bytes(serialization.Encoding.PEM))
        return file


def _new_key() -> rsa.RSAPrivateKey:
    return rsa.generate_private_key(public_exponent=65537, key_size=2048)
