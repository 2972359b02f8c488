"""Creates the TLS context of a listener."""

import os
import ssl
from pathlib import Path
from typing import NoReturn, TypeAlias

from inferry.core.errors import InvalidInput

File: TypeAlias = str | os.PathLike[str]


def server_context(cert: File | None, key: File | None, client_ca: File | None) -> ssl.SSLContext | None:
    """Return `None` if there is no certificate. With `client_ca`, a client must present one that this CA signed."""
    if cert is None:
        if key is not None or client_ca is not None:
            raise InvalidInput("TLS needs the server's certificate too (--tls-cert)")
        return None
    for file in filter(None, (cert, key, client_ca)):
        try:
            Path(file).open("rb").close()  # OpenSSL's error would not name the file.
        except OSError as error:
            raise InvalidInput(f"cannot read {file}: {error.strerror}") from None

    def refuse_password() -> NoReturn:  # OpenSSL would otherwise prompt at the terminal.
        raise InvalidInput(f"the key in {key or cert} is encrypted; give one with no password")

    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.minimum_version = ssl.TLSVersion.TLSv1_2
    context.options |= ssl.OP_NO_RENEGOTIATION
    context.set_alpn_protocols(["h2", "http/1.1"])
    try:
        context.load_cert_chain(cert, key, refuse_password)
    except ssl.SSLError as error:
        if error.reason in ("KEY_VALUES_MISMATCH", "NO_CERTIFICATE_ASSIGNED"):
            raise InvalidInput(f"the key in {key or cert} is not that of the certificate in {cert}") from None
        raise InvalidInput(f"expected a PEM certificate in {cert} and its PEM key in {key or cert}") from None
    if client_ca is not None:
        try:
            context.load_verify_locations(client_ca)
        except ssl.SSLError:
            raise InvalidInput(f"expected PEM certificates in {client_ca}") from None
        context.verify_mode = ssl.CERT_REQUIRED
    return context
