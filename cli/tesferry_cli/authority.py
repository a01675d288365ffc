"""A private certificate authority, for mutual TLS between the services and their callers."""

from collections.abc import Sequence
from datetime import UTC, datetime, timedelta
from typing import cast

from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec
from cryptography.x509.oid import ExtendedKeyUsageOID

_CLOCK_SKEW = timedelta(hours=1)
_PEM = serialization.Encoding.PEM
_SIGNS_CERTIFICATES = x509.KeyUsage(
    digital_signature=False,
    content_commitment=False,
    key_encipherment=False,
    data_encipherment=False,
    key_agreement=False,
    key_cert_sign=True,
    crl_sign=False,
    encipher_only=False,
    decipher_only=False,
)


def issue(hosts: Sequence[str], lifetime: timedelta, ca_key: bytes | None) -> dict[str, bytes]:
    """PEM by file name: `ca`, the server's `tls` and `client`, each as `.crt` and `.key`.

    With the `ca.key` of an earlier call, the certificates of both calls accept each other.
    """
    signer = _load_key(ca_key) if ca_key else _new_key()
    now = datetime.now(UTC)

    def pair(
        name: str, key: ec.EllipticCurvePrivateKey, *extensions: x509.ExtensionType
    ) -> dict[str, bytes]:
        builder = x509.CertificateBuilder(
            issuer_name=x509.Name.from_rfc4514_string("CN=tesferry ca"),
            subject_name=x509.Name.from_rfc4514_string(f"CN=tesferry {name}"),
            public_key=key.public_key(),
            serial_number=x509.random_serial_number(),
            not_valid_before=now - _CLOCK_SKEW,
            not_valid_after=now + lifetime,
        )
        for extension in (
            x509.SubjectKeyIdentifier.from_public_key(key.public_key()),
            x509.AuthorityKeyIdentifier.from_issuer_public_key(signer.public_key()),
            *extensions,
        ):
            is_critical = isinstance(extension, x509.BasicConstraints | x509.KeyUsage)
            builder = builder.add_extension(extension, is_critical)
        return {
            f"{name}.crt": builder.sign(signer, hashes.SHA256()).public_bytes(_PEM),
            f"{name}.key": key.private_bytes(
                _PEM, serialization.PrivateFormat.PKCS8, serialization.NoEncryption()
            ),
        }

    names = x509.SubjectAlternativeName(map(x509.DNSName, hosts))
    return (
        pair("ca", signer, x509.BasicConstraints(ca=True, path_length=0), _SIGNS_CERTIFICATES)
        | pair("tls", _new_key(), x509.ExtendedKeyUsage([ExtendedKeyUsageOID.SERVER_AUTH]), names)
        | pair("client", _new_key(), x509.ExtendedKeyUsage([ExtendedKeyUsageOID.CLIENT_AUTH]))
    )


def _new_key() -> ec.EllipticCurvePrivateKey:
    return ec.generate_private_key(ec.SECP256R1())


def _load_key(pem: bytes) -> ec.EllipticCurvePrivateKey:
    return cast(ec.EllipticCurvePrivateKey, serialization.load_pem_private_key(pem, None))
