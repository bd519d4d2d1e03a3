"""TLS and SASL against a real broker, which has a listener for each way in."""

import base64
import ipaddress
import json
import logging
import subprocess
import time
from datetime import UTC, datetime, timedelta
from types import SimpleNamespace

import confluent_kafka.admin as admin_api
import faust
import pytest
from aiohttp import web
from aiohttp.test_utils import TestServer
from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec

import streamjoin as sj
import streamjoin.faust
from streamjoin.connectors.kafka.cluster import KafkaCluster
from streamjoin.connectors.kafka.security import client_settings
from tests.conftest import started
from tests.serving import paired
from tests.support import ENV, T, admin, cli, consume, produce, wait_until
from tools.broker import LightBroker
from tools.processes import free_port

PASSWORD, WRONG = "s3cret; with=signs", "n0t-the-s3cret"
PEM = serialization.Encoding.PEM


def certificate(folder, name, issuer=None, password=None):
    """Writes NAME.crt, NAME.key, and both as NAME.pem. Without an issuer it is an authority."""
    key, now = ec.generate_private_key(ec.SECP256R1()), datetime.now(UTC)
    subject = x509.Name([x509.NameAttribute(x509.NameOID.COMMON_NAME, name)])
    signer, signer_name = issuer or (key, subject)
    loopback = x509.SubjectAlternativeName([x509.IPAddress(ipaddress.ip_address("127.0.0.1"))])
    builder = x509.CertificateBuilder(
        signer_name, subject, key.public_key(), 1, now - timedelta(1), now + timedelta(1)
    ).add_extension(x509.BasicConstraints(not issuer, None), True)
    for extension in (
        loopback,
        x509.SubjectKeyIdentifier.from_public_key(key.public_key()),
        x509.AuthorityKeyIdentifier.from_issuer_public_key(signer.public_key()),
        x509.KeyUsage(True, False, False, False, False, not issuer, False, False, False),
    ):
        builder = builder.add_extension(extension, False)
    public = builder.sign(signer, hashes.SHA256()).public_bytes(PEM)
    lock = serialization.BestAvailableEncryption(password) if password else None
    private = key.private_bytes(
        PEM, serialization.PrivateFormat.PKCS8, lock or serialization.NoEncryption()
    )
    for suffix, content in (("crt", public), ("key", private), ("pem", private + public)):
        (folder / f"{name}.{suffix}").write_bytes(content)
    return key, subject


@pytest.fixture(scope="module")
def keys(tmp_path_factory):
    folder = tmp_path_factory.mktemp("keys")
    authority = certificate(folder, "authority")
    certificate(folder, "broker", authority)
    certificate(folder, "client", authority, PASSWORD.encode())
    certificate(folder, "stranger")
    return folder


@pytest.fixture(scope="module")
def secured(keys):
    protocols = {"PLAINTEXT": "PLAINTEXT", "CONTROLLER": "PLAINTEXT", "MUTUAL": "SSL"}
    protocols |= {"LOGIN": "SASL_SSL", "CLEAR": "SASL_PLAINTEXT"}
    ports = {name: free_port() for name in protocols}
    modules = "org.apache.kafka.common.security"
    plain = f'{modules}.plain.PlainLoginModule required user_ada="{PASSWORD}";'
    settings = {
        "listeners": ",".join(f"{name}://127.0.0.1:{port}" for name, port in ports.items()),
        "listener.security.protocol.map": ",".join(map(":".join, protocols.items())),
        "controller.quorum.voters": f"1@127.0.0.1:{ports['CONTROLLER']}",
        "ssl.keystore.type": "PEM",
        "ssl.keystore.location": keys / "broker.pem",
        "ssl.truststore.type": "PEM",
        "ssl.truststore.location": keys / "authority.crt",
        "listener.name.mutual.ssl.client.auth": "required",
        "listener.name.login.sasl.enabled.mechanisms": "PLAIN,SCRAM-SHA-256,SCRAM-SHA-512",
        "listener.name.clear.sasl.enabled.mechanisms": "PLAIN,OAUTHBEARER",
        # Kafka's own validator, which takes a token that is not signed, and checks its claims.
        "listener.name.clear.oauthbearer.sasl.jaas.config": (
            f"{modules}.oauthbearer.OAuthBearerLoginModule required "
            'unsecuredLoginStringClaim_sub="broker" unsecuredValidatorRequiredScope="kafka";'
        ),
        **{f"listener.name.{name}.plain.sasl.jaas.config": plain for name in ("login", "clear")},
        **{
            f"listener.name.login.scram-sha-{bits}.sasl.jaas.config": (
                f"{modules}.scram.ScramLoginModule required;"
            )
            for bits in (256, 512)
        },
    }
    for broker in started(LightBroker(ports["PLAINTEXT"], settings)):
        client = admin(broker)
        wait_until(lambda client=client: client.list_topics(timeout=30).brokers)
        for mechanism in ("SCRAM_SHA_256", "SCRAM_SHA_512"):
            kind = admin_api.ScramCredentialInfo(admin_api.ScramMechanism[mechanism], 4096)
            user = admin_api.UserScramCredentialUpsertion("ada", kind, PASSWORD.encode())
            client.alter_user_scram_credentials([user])["ada"].result()
        yield SimpleNamespace(broker=broker, **{n: f"127.0.0.1:{p}" for n, p in ports.items()})


def login(keys, **changes):
    return {
        "security.protocol": "SASL_SSL",
        "sasl.username": "ada",
        "sasl.password": PASSWORD,
        "ssl.ca.location": keys / "authority.crt",
    } | {name.replace("_", "."): value for name, value in changes.items()}


def mutual(keys):
    return {
        "security.protocol": "SSL",
        "ssl.ca.location": keys / "authority.crt",
        "ssl.certificate.location": keys / "client.crt",
        "ssl.key.location": keys / "client.key",
        "ssl.key.password": PASSWORD,
    }


def fed(broker, unique):
    for name in "ab":
        produce(broker, f"{unique}{name}", [{"room": "lab", "ts": T, "value": name}])
    return paired(unique, f"{unique}a", f"{unique}b", unique)


@pytest.mark.parametrize("way", ["PLAIN", "SCRAM-SHA-256", "SCRAM-SHA-512", "clear", "mutual"])
async def test_a_job_runs_and_no_log_has_the_password(secured, keys, unique, way, caplog):
    caplog.set_level(logging.DEBUG)
    brokers, config = {
        "clear": (secured.CLEAR, login(keys, security_protocol="SASL_PLAINTEXT")),
        "mutual": (secured.MUTUAL, mutual(keys)),
    }.get(way, (secured.LOGIN, login(keys, sasl_mechanism=way)))
    await fed(secured.broker, unique).serve(brokers=brokers, client_config=config, until_end=True)
    assert [(r["a_value"], r["b_value"]) for r in consume(secured.broker, unique)] == [("a", "b")]
    assert "Request to" in caplog.text and "s3cret" not in caplog.text


def test_every_command_takes_a_java_file_or_variables(secured, keys, unique, tmp_path):
    file = tmp_path / "client.properties"
    file.write_text(
        "# As Kafka's own tools take it\nsecurity.protocol = SASL_SSL\nacks=all\n"
        f"sasl.mechanism: SCRAM-SHA-512\nssl.truststore.location={keys / 'authority.crt'}\n"
        "sasl.jaas.config=org.apache.kafka.common.security.scram.ScramLoginModule required \\\n"
        f'    username="ada" \\\n    password="{PASSWORD}";\n'
    )
    variables = {f"KAFKA_{n.upper().replace('.', '_')}": str(v) for n, v in login(keys).items()}
    source, target = (f"kafka://{secured.LOGIN}/{unique}{end}" for end in ("-in", ""))
    cli("simulate", "--rows", 40, "-o", source, "--client-config", file)
    window = ["--time", "ts", "--window", "1d", "--agg", "count"]
    cli("reduce", source, *window, "--until-end", "-o", target, env=ENV | variables)
    assert [row["count"] for row in consume(secured.broker, unique)] == [40]
    told = cli("status", target, "--json", env=ENV | {"STREAMJOIN_CLIENT_CONFIG": str(file)})
    assert sum(json.loads(told.stdout)["totals"]["rows_in"].values()) == 40
    wrong = ENV | variables | {"KAFKA_SASL_PASSWORD": WRONG}
    refused = cli("reset", target, "-y", env=wrong, status=1, stdin=subprocess.DEVNULL).stderr
    assert refused.count("\n") == 1 and "authentication failed" in refused and WRONG not in refused
    cli("reset", target, "-y", "--client-config", file)


async def test_what_is_wrong_is_named(secured, keys):
    trusting = {"security.protocol": "SSL", "ssl.ca.location": keys / "authority.crt"}
    stranger = trusting | {"ssl.keystore.location": keys / "stranger.pem"}
    in_clear = login(keys, security_protocol="SASL_PLAINTEXT")
    for brokers, config, cause in [
        (secured.LOGIN, login(keys, sasl_password=WRONG), "wrong user name or password"),
        (
            secured.LOGIN,
            login(keys, sasl_password=WRONG, sasl_mechanism="SCRAM-SHA-256"),
            "wrong user name or password for SCRAM-SHA-256",
        ),
        (secured.LOGIN, login(keys, ssl_ca_location=keys / "stranger.crt"), "is not trusted"),
        (secured.MUTUAL, {"security.protocol": "SSL"}, "is not trusted"),
        (secured.LOGIN.replace("127.0.0.1", "localhost"), login(keys), "Hostname mismatch"),
        (secured.MUTUAL, trusting, "client certificate"),
        (secured.MUTUAL, stranger, "client certificate"),
        (secured.CLEAR, in_clear | {"sasl.mechanism": "SCRAM-SHA-512"}, "does not offer"),
        (secured.CLEAR, {}, "security.protocol=PLAINTEXT"),
        (secured.LOGIN, {}, "security.protocol=PLAINTEXT"),
        (secured.PLAINTEXT, trusting, "security.protocol=SSL"),
        (secured.PLAINTEXT, in_clear, "does not use SASL"),
    ]:
        with pytest.raises(sj.RunError, match=cause) as raised:
            await KafkaCluster(brokers, config).__aenter__()
        assert "s3cret" not in str(raised.value)


async def test_checks_are_only_dropped_when_asked(secured, keys):
    for brokers, config in [
        (
            secured.LOGIN.replace("127.0.0.1", "localhost"),
            login(keys, ssl_endpoint_identification_algorithm=""),
        ),
        (
            secured.LOGIN,
            login(keys, ssl_ca_location="", enable_ssl_certificate_verification="false"),
        ),
    ]:
        async with KafkaCluster(brokers, config) as cluster:
            assert await cluster.extents("absent") == {}


def test_a_mistake_in_the_properties_is_named(keys, tmp_path):
    (tmp_path / "store.jks").write_bytes(b"\xfe\xed\xfe\xed\0\0\0\2")
    for config, cause in [
        (tmp_path / "absent", "cannot read"),
        (tmp_path / "store.jks", "not a properties file"),
        ({"sasl.password": PASSWORD}, "set security.protocol too"),
        ({"security.protocol": "TLS"}, "one of PLAINTEXT, SSL"),
        (login(keys, sasl_password=""), "needs sasl.password"),
        (login(keys, sasl_mechanism="GSSAPI"), "one of PLAIN, SCRAM"),
        (login(keys, ssl_ca_location=tmp_path / "absent"), "cannot read"),
        (login(keys, ssl_ca_location=tmp_path / "store.jks"), "keytool"),
        (mutual(keys) | {"ssl.key.password": WRONG}, "ssl.key.password"),
        (mutual(keys) | {"ssl.key.password": ""}, "ssl.key.password"),
    ]:
        with pytest.raises(sj.JobError, match=cause) as raised:
            client_settings(config)
        assert "s3cret" not in str(raised.value)


async def test_a_hosted_job_uses_the_faust_apps_credentials(secured, keys, unique):
    credentials = faust.SASLCredentials(
        username="ada",
        password=PASSWORD,
        ssl_context=client_settings(login(keys))["ssl_context"],
        mechanism="SCRAM-SHA-512",
    )
    app = faust.App(
        "host", broker=f"kafka://{secured.LOGIN}", broker_credentials=credentials, web_enabled=False
    )
    job = fed(secured.broker, unique)
    await job.serve(**await streamjoin.faust._bound(app, job, {"until_end": True}))
    assert len(consume(secured.broker, unique)) == 1


def token(scope):
    claims = {"sub": "ada", "scope": scope, "iat": time.time(), "exp": time.time() + 600}
    parts = (json.dumps(each).encode() for each in ({"alg": "none"}, claims))
    return "".join(base64.urlsafe_b64encode(each).decode().rstrip("=") + "." for each in parts)


async def test_oauthbearer(secured, unique, tmp_path, caplog):
    caplog.set_level(logging.DEBUG)
    granted = []

    async def grant(request):
        form, login = await request.post(), base64.b64decode(request.headers["Authorization"][6:])
        if (login, form["grant_type"]) != (b"ada:s3cret", "client_credentials"):
            return web.json_response({"error": "invalid_client"}, status=401)
        granted.append(token(form["scope"]))
        return web.json_response({"access_token": granted[-1], "expires_in": 600})

    async def copy(out, **properties):
        config = {"security.protocol": "SASL_PLAINTEXT", "sasl.mechanism": "OAUTHBEARER"}
        config |= {f"sasl.{name.replace('_', '.')}": value for name, value in properties.items()}
        job = sj.Job(f"{unique}-{out}", {f"{unique}-{out}": sj.source(unique)})
        await job.serve(brokers=secured.CLEAR, client_config=config, until_end=True)
        return consume(secured.broker, f"{unique}-{out}")

    produce(secured.broker, unique, [{"v": 1}])
    app = web.Application()
    app.router.add_post("/token", grant)
    async with TestServer(app, host="127.0.0.1") as server:
        url = {"oauthbearer_token_endpoint_url": str(server.make_url("/token"))}
        jaas = 'Module required clientId="ada" clientSecret="s3cret" scope="kafka";'
        assert await copy("java", jaas_config=jaas, **url) == [{"v": 1}]
        assert len(granted) == 1
        with pytest.raises(sj.RunError, match="refused the OAuth token"):
            await copy("never", jaas_config=jaas.replace("kafka", "mail"), **url)
        with pytest.raises(sj.RunError, match=r"gave no token \(HTTP 401\)") as raised:
            await copy("never", oauthbearer_client_id="ada", oauthbearer_client_secret=WRONG, **url)
    (path := tmp_path / "token").write_text(token("kafka") + "\n")
    assert await copy("file", oauthbearer_token_endpoint_url=path.as_uri()) == [{"v": 1}]
    assert not any(each in caplog.text + str(raised.value) for each in ("s3cret", *granted))
