"""How to mend a failure of TLS, with a broker, its admin API or a relay."""

import datetime
import re
from contextlib import suppress
from pathlib import Path

from cryptography import x509

from federation.config.broker import TlsFiles

_INSPECTED = "if a proxy inspects TLS, use the proxy's authority"


def advice_on_tls(problem: str, tls: TlsFiles, server: str) -> str | None:
    """None if the problem is not with TLS. The reasons are in OpenSSL's words, and the first match counts."""
    if tls.ca is None:
        untrusted = f"set broker.tls.ca to the authority that signed the {server}'s certificate; {_INSPECTED}"
    else:
        untrusted = (
            f"{tls.ca} does not hold the authority that signed the {server}'s certificate; get a current copy "
            f"from the {server}'s operator, with its whole chain; {_INSPECTED}"
        )
    if _has_expired(tls.ca):
        expired = f"a certificate in {tls.ca} has expired; get a current copy from the {server}'s operator"
    else:
        expired = f"have the {server}'s operator renew its certificate"
    causes = {
        r"[Hh]ostname mismatch|address mismatch": f"use the host name that the {server}'s certificate holds",
        r"certificate has expired": expired,
        r"certificate is not yet valid": f"check this machine's clock, and the date on the {server}'s certificate",
        r"verify failed: .*(issuer certificate|self.signed|first certificate|signature failure)": untrusted,
        r"certificate verify failed": f"have the {server}'s operator issue a certificate without that fault",
        r"cannot load the files|\[X509|PEM lib": "correct the files in broker.tls, which must be PEM with no password",
        r"ALERT_CERTIFICATE_EXPIRED": "renew our own certificate, in broker.tls.cert",
        r"ALERT_(UNKNOWN_CA|\w*CERTIFICATE|HANDSHAKE_FAILURE)": advice_on_our_certificate(tls),
        r"WRONG_VERSION|RECORD_LAYER_FAILURE": f"that port speaks no TLS; check it, or give the {server} a certificate",
        r"\[SSL": f"check that this port speaks TLS; {advice_on_our_certificate(tls)}",
    }
    return next((advice for sign, advice in causes.items() if re.search(sign, problem)), None)


def advice_on_our_certificate(tls: TlsFiles) -> str:
    if tls.cert is None:
        return "if it asks for a client certificate, set broker.tls.cert and broker.tls.key"
    if _has_expired(tls.cert):
        return f"renew our own certificate, since one in {tls.cert} has expired"
    return f"ask its operator whether it trusts the authority that signed {tls.cert}"


def _has_expired(file: Path | None) -> bool:
    with suppress(OSError, ValueError):
        certificates = x509.load_pem_x509_certificates(file.read_bytes()) if file else []
        return any(each.not_valid_after_utc < datetime.datetime.now(datetime.UTC) for each in certificates)
    return False
