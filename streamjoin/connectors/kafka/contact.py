"""Why a cluster does not let us in. aiokafka only logs the cause, so we knock once ourselves."""

import asyncio
import ssl
from collections.abc import Mapping
from typing import Any

from aiokafka import errors
from aiokafka.conn import collect_hosts, create_conn
from aiokafka.protocol.metadata import MetadataRequest

_PATIENCE_MS = 2_000
_NOT_SECURITY = ("bootstrap_servers", "client_id")


async def why_refused(settings: Mapping[str, Any]) -> str | None:
    """None if no broker is there, or one now lets us in."""
    hosts = collect_hosts(settings["bootstrap_servers"], randomize=False)
    causes = await asyncio.gather(*(_knock(host, port, settings) for host, port, _ in hosts))
    return next(filter(None, causes), None)


async def _knock(host: str, port: int, settings: Mapping[str, Any]) -> str | None:
    security = {name: value for name, value in settings.items() if name not in _NOT_SECURITY}
    broker, protocol = f"{host}:{port}", security["security_protocol"]
    try:
        connection = await create_conn(host, port, request_timeout_ms=_PATIENCE_MS, **security)
        try:
            await connection.send(MetadataRequest([]))
        finally:
            connection.close()
    except ssl.SSLCertVerificationError as error:
        return (
            f"the TLS certificate of {broker} is not trusted ({error.verify_message.rstrip('.')}): "
            "check the host's name, and ssl.ca.location"
        )
    except errors.SaslAuthenticationFailed:
        return (
            f"SASL authentication failed at {broker}: wrong user name or password "
            f"for {security['sasl_mechanism']}"
        )
    except errors.UnsupportedSaslMechanismError:
        return f"{broker} does not offer the sasl.mechanism {security['sasl_mechanism']}"
    except errors.IllegalSaslStateError:
        return f"{broker} does not use SASL, and security.protocol is {protocol}"
    except (ssl.SSLError, ConnectionResetError, errors.KafkaError):
        also = ", and the client certificate if it needs one" if protocol.endswith("SSL") else ""
        return (
            f"no Kafka broker answers at {broker} to security.protocol={protocol}, "
            f"though something listens there: check that setting{also}"
        )
    except OSError:
        pass
    return None
