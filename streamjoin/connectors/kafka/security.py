"""TLS and SASL, from Kafka's usual client properties, in Java's spelling or librdkafka's.

No message here repeats a value that may be a secret.
"""

import logging
import os
import re
import ssl
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from streamjoin.errors import JobError

log = logging.getLogger("streamjoin")

PROTOCOLS = ("PLAINTEXT", "SSL", "SASL_PLAINTEXT", "SASL_SSL")
MECHANISMS = ("PLAIN", "SCRAM-SHA-256", "SCRAM-SHA-512", "OAUTHBEARER")
# Each property that we use, and its other spellings.
_SPELLINGS = {
    "security.protocol": (),
    "sasl.mechanism": ("sasl.mechanisms",),
    "sasl.username": (),
    "sasl.password": (),
    "sasl.jaas.config": (),
    "sasl.oauthbearer.token.endpoint.url": (),
    "sasl.oauthbearer.client.id": ("sasl.oauthbearer.client.credentials.client.id",),
    "sasl.oauthbearer.client.secret": ("sasl.oauthbearer.client.credentials.client.secret",),
    "sasl.oauthbearer.scope": (),
    "sasl.oauthbearer.extensions": (),
    "ssl.ca.location": ("ssl.truststore.location",),
    "ssl.ca.pem": ("ssl.truststore.certificates",),
    "ssl.certificate.location": ("ssl.keystore.location",),
    "ssl.key.location": (),
    "ssl.key.password": (),
    "ssl.endpoint.identification.algorithm": (),
    "enable.ssl.certificate.verification": (),
}
_USUAL = {other: name for name, others in _SPELLINGS.items() for other in (name, *others)}
_JAAS_OPTION = r"""(\w+)\s*=\s*(?:"((?:[^"\\]|\\.)*)"|'((?:[^'\\]|\\.)*)'|([^\s;]+))"""


@dataclass(frozen=True)
class Credentials:
    """A `client_config` that is already aiokafka's arguments, as a host application has them."""

    settings: Mapping[str, Any] = field(repr=False)


def client_properties(client_config: Any = None) -> dict[str, str]:
    """The `KAFKA_*` variables, and over them a mapping or a properties file."""
    variables = {name: "KAFKA_" + name.upper().replace(".", "_") for name in _USUAL}
    # Compose and Kubernetes pass a variable that has no value as an empty one.
    found = [(name, os.environ[each]) for name, each in variables.items() if os.environ.get(each)]
    if client_config is None or isinstance(client_config, Credentials):
        client_config = os.environ.get("STREAMJOIN_CLIENT_CONFIG") or {}
    found += (client_config if isinstance(client_config, Mapping) else _read(client_config)).items()
    return {_USUAL.get(name, name): str(value) for name, value in found}


def _read(path: str | Path) -> dict[str, str]:
    import javaproperties

    try:
        return dict(javaproperties.loads(Path(path).read_text("utf-8-sig")))
    except OSError as error:
        raise JobError(f"cannot read the client properties {path}: {error.strerror}") from None
    except ValueError:
        raise JobError(f"{path} is not a properties file in UTF-8") from None


def client_settings(client_config: Any = None) -> Mapping[str, Any]:
    """The arguments that secure an aiokafka client."""
    if isinstance(client_config, Credentials):
        return client_config.settings
    given = client_properties(client_config)
    protocol = _choice(given, "security.protocol", PROTOCOLS)
    for prefix, part in (("sasl.", "SASL"), ("ssl.", "SSL")):
        named = [name for name in given if name.startswith(prefix) and name in _SPELLINGS]
        if named and "security.protocol" not in given:
            able = " or ".join(each for each in PROTOCOLS if part in each)
            raise JobError(f"{named[0]} is set, so set security.protocol too: {able}")
    settings: dict[str, Any] = {"security_protocol": protocol}
    if protocol.endswith("SSL"):
        settings["ssl_context"] = _tls(given)
    return settings | (_sasl(given) if protocol.startswith("SASL") else {})


def _choice(given: Mapping[str, str], name: str, choices: tuple[str, ...]) -> str:
    if (value := given.get(name, choices[0]).strip().upper()) not in choices:
        raise JobError(f"{name} is one of {', '.join(choices)}")
    return value


def _sasl(given: Mapping[str, str]) -> dict[str, Any]:
    options = re.findall(_JAAS_OPTION, given.get("sasl.jaas.config", ""))
    jaas = {name: re.sub(r"\\(.)", r"\1", "".join(values)) for name, *values in options}
    settings = {"sasl_mechanism": _choice(given, "sasl.mechanism", MECHANISMS)}
    if settings["sasl_mechanism"] == "OAUTHBEARER":
        from streamjoin.connectors.kafka.oauth import Tokens

        return {**settings, "sasl_oauth_token_provider": Tokens(given, jaas)}
    for part in ("username", "password"):
        if not (value := given.get(f"sasl.{part}") or jaas.get(part)):
            raise JobError(f"SASL needs sasl.{part}, or sasl.jaas.config with a {part}")
        settings[f"sasl_plain_{part}"] = value
    return settings


def _tls(given: Mapping[str, str]) -> ssl.SSLContext:
    authority, own, key = (
        given.get(f"ssl.{part}.location", "").strip() or None
        for part in ("ca", "certificate", "key")
    )
    for path in filter(None, (authority, own, key)):
        if not os.access(path, os.R_OK):
            shown = "a key given in place of its path" if "-----" in path else path
            raise JobError(f"TLS cannot read {shown}")
    try:
        context = ssl.create_default_context(cafile=authority, cadata=given.get("ssl.ca.pem"))
    except (OSError, TypeError):
        raise JobError(
            f"{authority or 'ssl.ca.pem'} holds no PEM certificate; "
            "export one from a JKS or PKCS12 store with `keytool -exportcert -rfc`"
        ) from None
    try:
        if own:
            # Given no password at all, OpenSSL would ask for one on the terminal.
            context.load_cert_chain(own, key, given.get("ssl.key.password", ""))
    except OSError:
        raise JobError(
            f"cannot use the certificate {own} with the key in {key or own}: both must be PEM, "
            "belong together, and ssl.key.password must be the key's"
        ) from None
    if given.get("ssl.endpoint.identification.algorithm", "https").strip().lower() in ("", "none"):
        context.check_hostname = False
    if given.get("enable.ssl.certificate.verification", "").strip().lower() == "false":
        log.warning("The brokers' certificates are not verified, so anyone can pose as them")
        context.check_hostname, context.verify_mode = False, ssl.CERT_NONE
    return context
