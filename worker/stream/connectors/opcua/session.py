"""Opens an OPC UA session. A secure one accepts only the server certificate that the settings name."""

import logging
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from datetime import UTC, datetime
from pathlib import Path
from typing import NamedTuple

from asyncua import Client, ua
from asyncua.crypto import security_policies, uacrypto
from confluent_kafka import KafkaException
from cryptography import x509
from cryptography.hazmat.primitives import serialization

from worker.errors import FatalError, InvalidInputError, TransientError
from worker.inputs.config import SourceConfig
from worker.stream.connectors.connection import ConnectionFailedError

REQUEST_TIMEOUT_SECONDS = 10
SESSION_TIMEOUT_MS = 60_000  # A controller has few sessions, and keeps that of a killed worker for this long.
# Strongest first. The deprecated policies, which use SHA-1, are not offered.
SECURITY_POLICIES = (
    security_policies.SecurityPolicyAes256Sha256RsaPss,
    security_policies.SecurityPolicyAes128Sha256RsaOaep,
    security_policies.SecurityPolicyBasic256Sha256,
)
SECURITY_MODES = frozendict(
    none=ua.MessageSecurityMode.None_, sign=ua.MessageSecurityMode.Sign, encrypt=ua.MessageSecurityMode.SignAndEncrypt
)

# It logs a traceback for each failed attempt. The error that it raises is reported instead.
logging.getLogger("asyncua").setLevel(logging.CRITICAL)


class SessionCertificates(NamedTuple):
    client_certificate: bytes  # DER, like the next two
    private_key: bytes
    server_certificate: bytes
    server_expiry: datetime
    application_uri: str


def load_certificates(source: SourceConfig) -> SessionCertificates | None:
    """Read the source's PEM or DER files, or return None without security. Raises InvalidInputError."""
    if source.effective_security == "none":
        return None
    assert source.certificate and source.private_key and source.server_certificate
    client_certificate = _load_certificate("certificate", source.certificate)
    server_certificate = _load_certificate("server_certificate", source.server_certificate)
    try:
        content = source.private_key.read_bytes()
        load_key = serialization.load_pem_private_key if b"-----" in content else serialization.load_der_private_key
        private_key = load_key(content, None)
    except (OSError, ValueError, TypeError) as error:
        raise InvalidInputError(f"cannot load private_key {source.private_key}: {error}") from None
    uris = [
        uri
        for extension in client_certificate.extensions
        if isinstance(extension.value, x509.SubjectAlternativeName)
        for uri in extension.value.get_values_for_type(x509.UniformResourceIdentifier)
    ]
    if not uris:
        raise InvalidInputError(f"certificate {source.certificate} needs a URI in its subjectAltName")
    der = serialization.Encoding.DER
    return SessionCertificates(
        client_certificate.public_bytes(der),
        private_key.private_bytes(der, serialization.PrivateFormat.PKCS8, serialization.NoEncryption()),
        server_certificate.public_bytes(der),
        server_certificate.not_valid_after_utc,
        uris[0],
    )


@asynccontextmanager
async def open_session(source: SourceConfig) -> AsyncIterator[Client]:
    """Yield a connected client. A failure of the connection, also in the body, raises ConnectionFailedError."""
    client = Client(source.public_url, timeout=REQUEST_TIMEOUT_SECONDS)
    client.name = client.description = "plantwatch"
    client.application_uri = "urn:plantwatch"
    client.session_timeout = SESSION_TIMEOUT_MS
    try:
        await _configure_security(client, source)
        username, password = source.credentials
        if username:
            client.set_user(username)
            client.set_password(password)
        async with client:
            yield client
    except ConnectionFailedError, InvalidInputError, TransientError, FatalError, KafkaException:
        raise
    except TimeoutError as error:
        raise ConnectionFailedError(f"no response in {REQUEST_TIMEOUT_SECONDS} s") from error
    except Exception as error:  # A malformed response can raise any error, and must not stop the worker.
        raise ConnectionFailedError(str(error) or type(error).__name__) from error


async def _configure_security(client: Client, source: SourceConfig) -> None:
    mode = SECURITY_MODES[source.effective_security]
    all_endpoints = await client.connect_and_get_server_endpoints()
    endpoints = {endpoint.SecurityPolicyUri: endpoint for endpoint in all_endpoints if endpoint.SecurityMode == mode}
    certificates = load_certificates(source)
    policy = next((policy for policy in SECURITY_POLICIES if policy.URI in endpoints), None)
    if not endpoints or (certificates and not policy):
        offers = {
            f"{name} ({(endpoint.SecurityPolicyUri or '').rpartition('#')[2]})"
            for endpoint in all_endpoints
            for name, offered_mode in SECURITY_MODES.items()
            if endpoint.SecurityMode == offered_mode
        }
        raise ConnectionFailedError(
            f'security is "{source.effective_security}", but the server offers {", ".join(sorted(offers))}'
        )
    if not (certificates and policy):
        return
    # This comparison only gives a clear message. The channel is encrypted to the configured certificate's key.
    if not (endpoints[policy.URI].ServerCertificate or b"").startswith(certificates.server_certificate):
        raise ConnectionFailedError(f"the server's certificate is not server_certificate {source.server_certificate}")
    if certificates.server_expiry < datetime.now(UTC):
        raise ConnectionFailedError(f"the server's certificate expired on {certificates.server_expiry:%Y-%m-%d}")
    client.application_uri = certificates.application_uri
    await client.set_security(
        policy,
        uacrypto.CertProperties(certificates.client_certificate, "der"),
        uacrypto.CertProperties(certificates.private_key, "der"),
        server_certificate=uacrypto.CertProperties(certificates.server_certificate, "der"),
        mode=mode,
    )


def _load_certificate(setting_name: str, path: Path) -> x509.Certificate:
    try:
        content = path.read_bytes()
        is_pem = b"-----BEGIN" in content
        return x509.load_pem_x509_certificate(content) if is_pem else x509.load_der_x509_certificate(content)
    except (OSError, ValueError) as error:
        raise InvalidInputError(f"cannot load {setting_name} {path}: {error}") from None
