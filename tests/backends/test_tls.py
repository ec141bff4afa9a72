"""Which certificates a party trusts, and what `doctor` makes of the rest. `test_newest_python` runs these too."""

import datetime
import re
import ssl
from contextlib import suppress

import pytest
from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec

from federation.cli.checks.tls import advice_on_tls
from federation.config.broker import TlsFiles
from mq_backends.settings import Tls

PEM, PAST, FUTURE = serialization.Encoding.PEM, (-2, -1), (1, 2)


class Certificate:
    """Like those of plain `openssl req -x509` and `openssl x509 -req`, it states no usage of its key."""

    def __init__(self, file, issuer=None, days=(-1, 1), is_authority=False):
        self.file, self.key = file, ec.generate_private_key(ec.SECP256R1())
        self.name, issuer = x509.Name.from_rfc4514_string(f"CN={file.name}"), issuer or self
        dates = [datetime.datetime.now(datetime.UTC) + datetime.timedelta(days=count) for count in days]
        builder = x509.CertificateBuilder(issuer.name, self.name, self.key.public_key(), 1, *dates)
        if is_authority:
            builder = builder.add_extension(x509.BasicConstraints(ca=True, path_length=None), critical=True)
        else:
            builder = builder.add_extension(x509.SubjectAlternativeName([x509.DNSName("broker")]), critical=False)
        secret = self.key.private_bytes(PEM, serialization.PrivateFormat.PKCS8, serialization.NoEncryption())
        file.write_bytes(builder.sign(issuer.key, hashes.SHA256()).public_bytes(PEM) + secret)


@pytest.fixture
def files(tmp_path):
    ca = Certificate(tmp_path / "ca", is_authority=True)
    old_ca = Certificate(tmp_path / "old_ca", days=PAST, is_authority=True)
    middle = Certificate(tmp_path / "middle", ca, is_authority=True)
    other_ca = Certificate(tmp_path / "other_ca", is_authority=True)
    for name, *how in [
        *[("good", ca), ("expired", ca, PAST), ("early", ca, FUTURE)],
        *[("of_old_ca", old_ca), ("of_middle", middle), ("of_other_ca", other_ca)],
    ]:
        Certificate(tmp_path / name, *how)
    (tmp_path / "garbage").write_text("not PEM")
    return tmp_path


def shake_hands(tls, served, host="broker", clients_ca=None):
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.load_cert_chain(served)
    if clients_ca:
        context.load_verify_locations(clients_ca)
        context.verify_mode = ssl.CERT_REQUIRED
    up, down = ssl.MemoryBIO(), ssl.MemoryBIO()
    client, server = tls.context().wrap_bio(down, up, server_hostname=host), context.wrap_bio(up, down, True)
    for _ in range(3):
        with suppress(ssl.SSLWantReadError):
            return client.read()
        with suppress(ssl.SSLError):
            server.write(b"welcome")


@pytest.mark.parametrize(("ca", "served"), [("ca", "good"), ("middle", "of_middle")])
def test_a_partys_own_authority_is_trusted(files, ca, served):
    assert shake_hands(Tls(ca=files / ca), files / served) == b"welcome"


@pytest.mark.parametrize(
    ("ours", "theirs", "advice"),
    [
        ({"ca": None}, {}, "^set broker.tls.ca"),
        ({"ca": "other_ca"}, {}, "other_ca does not hold the authority that signed the broker's certificate"),
        ({"ca": "garbage"}, {}, "must be PEM"),
        ({"cert": "garbage"}, {}, "must be PEM"),
        ({"ca": "old_ca"}, {"served": "of_old_ca"}, "a certificate in .*old_ca has expired"),
        ({}, {"served": "expired"}, "have the broker's operator renew"),
        ({}, {"served": "early"}, "this machine's clock"),
        ({}, {"host": "other"}, "use the host name"),
        ({}, {"clients_ca": "ca"}, "set broker.tls.cert"),
        ({"cert": "expired"}, {"clients_ca": "ca"}, "renew our own certificate"),
        ({"cert": "of_other_ca"}, {"clients_ca": "ca"}, "whether it trusts the authority that signed .*of_other_ca"),
    ],
)
def test_each_failure_has_its_own_advice_which_sets_nothing_that_is_set(files, ours, theirs, advice):
    given = {key: files / name for key, name in ({"ca": "ca"} | ours).items() if name}
    server = {key: name if key == "host" else files / name for key, name in ({"served": "good"} | theirs).items()}
    with pytest.raises(ssl.SSLError) as failure:
        shake_hands(Tls(**given), **server)
    found = advice_on_tls(str(failure.value), TlsFiles(**given), "broker")
    assert re.search(advice, found), found
    assert not [key for key in given if f"set broker.tls.{key}" in found]
