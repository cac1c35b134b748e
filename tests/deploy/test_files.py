"""Validates each deployment file with its own tool, and the documentation examples about deployment."""

import re
import shutil
import subprocess
import sys
from pathlib import Path

import msgspec
from prometheus_client.metrics import MetricWrapperBase

from tests.support.live_alerts import make_live_alert
from tests.support.requirements import require_service
from worker.settings import load_settings
from worker.stream import metrics

PROJECT_ROOT = Path(__file__).parents[2]
METRIC_FAMILIES = [metric.describe()[0] for metric in vars(metrics).values() if isinstance(metric, MetricWrapperBase)]
METRIC_NAMES = {family.name + "_total" * (family.type == "counter") for family in METRIC_FAMILIES}


def read_code_block(page, language):
    return re.search(f"```{language}\n(.*?)```", (PROJECT_ROOT / "docs" / page).read_text(), re.S)[1]


def test_prometheus_rules_are_valid_and_use_existing_metrics():
    require_service(shutil.which("promtool"), "promtool")
    rules_path = PROJECT_ROOT / "deploy/prometheus-rules.yaml"
    subprocess.run(["promtool", "check", "rules", rules_path], check=True)
    assert {
        name.removesuffix("_bucket") for name in re.findall(r"plantwatch_\w+", rules_path.read_text())
    } <= METRIC_NAMES


def test_documentation_lists_exactly_the_exported_metrics():
    assert (
        set(re.findall(r"^\| `(plantwatch_\w+)`", (PROJECT_ROOT / "docs/deploying.md").read_text(), re.M))
        == METRIC_NAMES
    )


def test_systemd_unit_passes_verification(tmp_path):
    require_service(shutil.which("systemd-analyze"), "systemd-analyze")
    unit_path = tmp_path / "plantwatch.service"
    unit_path.write_text(
        (PROJECT_ROOT / "deploy" / unit_path.name).read_text().replace("/opt/plantwatch/bin/plantwatch", "/bin/true")
    )
    result = subprocess.run(["systemd-analyze", "verify", unit_path], capture_output=True, text=True)
    assert (result.returncode, unit_path.name in result.stderr) == (0, False), result.stderr


def test_systemd_unit_gives_libpq_an_accessible_home_directory():
    directives = (PROJECT_ROOT / "deploy/plantwatch.service").read_text().splitlines()
    assert {"ProtectHome=tmpfs", "Environment=HOME=%S/plantwatch", "StateDirectory=plantwatch"} <= set(directives)


def test_documented_settings_are_valid(tmp_path, monkeypatch):
    (tmp_path / "secret").write_text("sqlite://")
    text = read_code_block("deploying.md", "toml") + read_code_block("alerting.md", "toml")
    (tmp_path / "plantwatch.toml").write_text(re.sub(r'file:[^"]+', "file:secret", text))
    monkeypatch.chdir(tmp_path)
    settings = load_settings()
    assert (settings.kafka["sasl.password"], settings.forward.min_tier) == ("sqlite://", "ordinary")


def test_documented_ten_line_subscriber_prints_alerts(deployment):
    code = read_code_block("alerting.md", "python")
    deployment.create_topic("alerts")
    deployment.produce([("pump-1", msgspec.json.encode(make_live_alert("a")))], "alerts")
    command = [sys.executable, "-c", code, deployment.brokers, deployment.get_topic_name("alerts")]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as subscriber:
        try:
            assert subscriber.stdout.readline() == "pump-1 raised ordinary flow is 24.1, expected 31.8\n"
        finally:
            subscriber.kill()
    assert len(code.splitlines()) == 10
