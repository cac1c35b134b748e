"""TLS, SASL and ACLs on a real broker, and the one-line error of a worker that cannot start."""

import re
import subprocess
from pathlib import Path

import pytest
from confluent_kafka import admin

from deploy.services import KafkaServer, find_free_port
from tests.support.deployment import Deployment, encode_native_messages, wait_until
from tests.support.receivers import WebhookServer
from worker.errors import FatalError
from worker.monitoring.backtesting.simulation import simulate_pump
from worker.settings import load_settings
from worker.stream.kafka.metadata import fetch_cluster_metadata

PASSWORD = "correct-horse"
GUARANTEES_PATH = Path(__file__).parents[2] / "docs/guarantees.md"


def create_certificate(directory, name):
    request = "req -x509 -newkey rsa:2048 -nodes -days 1 -subj /CN=test -addext subjectAltName=IP:127.0.0.1"
    outputs = f"-keyout {name}.key -out {name}.crt"
    subprocess.run(["openssl", *request.split(), *outputs.split()], cwd=directory, check=True, capture_output=True)
    return directory / f"{name}.crt"


@pytest.fixture(scope="module")
def secure_broker(brokers, tmp_path_factory):
    """A broker that restricts the user `worker` to its ACLs. The tests' anonymous clients are superusers."""
    directory = tmp_path_factory.mktemp("secure")
    certificate_path = create_certificate(directory, "broker")
    (directory / "store.pem").write_text((directory / "broker.key").read_text() + certificate_path.read_text())
    jaas_key = "listener.name.sasl_ssl.{}.sasl.jaas.config"
    jaas_value = "org.apache.kafka.common.security.{} required {};"
    properties = {
        "ssl.keystore.type": "PEM",
        "ssl.keystore.location": directory / "store.pem",
        "sasl.enabled.mechanisms": "PLAIN,SCRAM-SHA-256,SCRAM-SHA-512",
        jaas_key.format("plain"): jaas_value.format("plain.PlainLoginModule", f'user_worker="{PASSWORD}"'),
        jaas_key.format("scram-sha-256"): jaas_value.format("scram.ScramLoginModule", ""),
        jaas_key.format("scram-sha-512"): jaas_value.format("scram.ScramLoginModule", ""),
        "authorizer.class.name": "org.apache.kafka.metadata.authorizer.StandardAuthorizer",
        "super.users": "User:ANONYMOUS",
    }
    with KafkaServer(properties, ("SSL", "SASL_SSL")) as broker:
        broker.certificate_path = certificate_path
        client = admin.AdminClient({"bootstrap.servers": broker.address})
        for mechanism in (admin.ScramMechanism.SCRAM_SHA_256, admin.ScramMechanism.SCRAM_SHA_512):
            credential_info = admin.ScramCredentialInfo(mechanism, 4096)
            upsertion = admin.UserScramCredentialUpsertion("worker", credential_info, PASSWORD.encode())
            client.alter_user_scram_credentials([upsertion])["worker"].result()
        yield broker


@pytest.fixture
def secure_deployment(secure_broker, tmp_path):
    with Deployment(secure_broker.address, tmp_path) as deployment:
        deployment.create_topic()
        yield deployment


def build_client_settings(secure_broker, mechanism="SCRAM-SHA-512", **overrides):
    protocol = "SASL_SSL" if mechanism else "SSL"
    properties = {"security.protocol": protocol, "ssl.ca.location": str(secure_broker.certificate_path)}
    if mechanism:
        properties |= {"sasl.mechanism": mechanism, "sasl.username": "worker", "sasl.password": PASSWORD}
    properties |= {name.replace("_", "."): value for name, value in overrides.items()}
    return {"brokers": f"127.0.0.1:{secure_broker.ports[protocol]}", "kafka": properties}


def grant_documented_acls(secure_deployment, omitted_resource=None):
    """Grant exactly the ACLs in docs/guarantees.md, except those for `omitted_resource`."""
    rows = re.findall(
        r"^\| (Topic|Group|TransactionalId) \| `(\S+)` \| (\w+) \| (.+) \|$", GUARANTEES_PATH.read_text(), re.M
    )
    acls = [
        admin.AclBinding(
            to_constant_name(resource),
            secure_deployment.sensor_topic if name == "sensors" else name.replace("plantwatch", secure_deployment.name),
            pattern.upper(),
            "User:worker",
            "*",
            to_constant_name(operation),
            "ALLOW",
        )
        for resource, name, pattern, operations in rows
        for operation in operations.split(", ")
        if resource != omitted_resource
    ]
    for future in secure_deployment.admin.create_acls(acls).values():
        future.result()


def to_constant_name(name):
    return re.sub("(?<=.)(?=[A-Z])", "_", name).upper()


def get_error_line(result):
    assert result.returncode == 1
    *log_lines, line = result.stderr.splitlines()
    assert all(log_line.startswith("{") for log_line in log_lines)
    assert "Traceback" not in result.stderr
    assert PASSWORD not in result.stderr
    return line


@pytest.mark.parametrize("mechanism", [None, "PLAIN", "SCRAM-SHA-256", "SCRAM-SHA-512"])
def test_tls_connects_with_and_without_sasl(secure_broker, mechanism):
    assert fetch_cluster_metadata(load_settings(**build_client_settings(secure_broker, mechanism))).brokers


@pytest.mark.parametrize("mechanism", ["PLAIN", "SCRAM-SHA-256"])
def test_wrong_password_is_rejected_by_each_mechanism(secure_broker, mechanism):
    with pytest.raises(FatalError, match=r"(?i)authentication failed"):
        fetch_cluster_metadata(load_settings(**build_client_settings(secure_broker, mechanism, sasl_password="wrong")))


def test_untrusted_broker_certificate_is_rejected(secure_broker, tmp_path):
    settings = build_client_settings(secure_broker, ssl_ca_location=str(create_certificate(tmp_path, "other")))
    with pytest.raises(FatalError, match="certificate"):
        fetch_cluster_metadata(load_settings(**settings))


def test_all_agents_work_with_documented_acls_and_password_file(secure_broker, secure_deployment, tmp_path):
    grant_documented_acls(secure_deployment)
    (tmp_path / "password").write_text(PASSWORD + "\n")
    secure_deployment.produce(
        [
            *((None, value) for _, value in encode_native_messages(simulate_pump("pump-1", 20))),
            *[("x", "garbage")] * 100,
        ]
    )
    with WebhookServer() as webhook:
        settings = build_client_settings(secure_broker, sasl_password=f"file:{tmp_path}/password")
        settings["forward"] = {"webhook": webhook.url}
        worker = secure_deployment.start_worker(**settings)
        worker.wait_until(lambda: worker.get_metric("plantwatch_recorded_readings_total") == 20, "the recorder")
        worker.wait_until(lambda: webhook.accepted_alerts, "the dead-letter alert to be forwarded")
        worker.stop()
        restarted = secure_deployment.start_worker(**settings)  # now the topics exist, and are validated
        assert secure_deployment.run_command("alerts", "shelve", "*", "--for", "1h", **settings).returncode == 0
        wait_until(lambda: "shelved" in dict(webhook.events).values(), "the shelved alert to be forwarded")
    assert "restarting from" not in worker.log + restarted.log
    assert PASSWORD not in worker.log + restarted.log


@pytest.mark.parametrize(
    ("omitted_resource", "expected_pattern"), [("Group", "group"), ("TransactionalId", "transactional ?id")]
)
def test_missing_acl_is_reported_in_one_line(secure_broker, secure_deployment, omitted_resource, expected_pattern):
    grant_documented_acls(secure_deployment, omitted_resource)
    result = secure_deployment.run_command("run", "--agents", "scorer", **build_client_settings(secure_broker))
    assert re.search(f"(?i){expected_pattern} authorization", get_error_line(result))


def test_wrong_credentials_are_reported_in_one_line(secure_broker, secure_deployment):
    result = secure_deployment.run_command("run", **build_client_settings(secure_broker, sasl_password=PASSWORD + "!"))
    assert re.match("(?i)plantwatch: Kafka at .* authentication failed", get_error_line(result))
    assert len(result.stderr.splitlines()) == 1


def test_missing_topic_is_reported_in_one_line(deployment):
    result = deployment.run_command("run")
    assert f"topic {deployment.sensor_topic} does not exist" in get_error_line(result)
    assert len(result.stderr.splitlines()) == 1


def test_unreachable_broker_is_reported_in_one_line(deployment):
    result = deployment.run_command("run", brokers=f"127.0.0.1:{find_free_port()}")
    assert re.match("plantwatch: cannot reach Kafka at .*refused", get_error_line(result))
    assert len(result.stderr.splitlines()) == 1
