"""Recorded assets and episodes for the tests of the console, the API and their services."""

import html
import re
from dataclasses import replace
from functools import cache

from tests.support.records import make_alert, write_records
from worker.monitoring.backtesting.simulation import START, inject_fault, simulate_pump
from worker.monitoring.config import AlertingConfig, TrainingConfig
from worker.monitoring.messages import Estimate, SensorContribution
from worker.monitoring.scoring.state import AssetState
from worker.monitoring.scoring.step import run_step
from worker.monitoring.training.trainer import train_model
from worker.readings import HOUR, get_current_timestamp
from worker.store import models

LIVE_START = START + HOUR


@cache
def train_pump_model():
    return replace(train_model(simulate_pump("pump", 3000), TrainingConfig(reference_rows=256)), version=1)


def record_asset(engine, asset, fault_size=0, age=0):
    """Record a model and ten minutes of readings that arrived `age` ago, with a flow fault in the last two.

    Returns the alerts.
    """
    model = train_pump_model()
    models.save_model(engine, asset, model, "engineer")
    readings = inject_fault(simulate_pump(asset, 600, 1, LIVE_START), "flow", 480, 600, fault_size)
    result = run_step(model, AssetState(asset), readings, AlertingConfig())
    write_records(engine, [result.scores], result.alerts, get_current_timestamp() - age)
    return result.alerts


def make_drift_alert(asset):
    trend = {"offset": 1.5, "rate": Estimate(0.25, 0.2, 0.3), "limit": 90.0, "days_to_limit": Estimate(40, 33, None)}
    sensors = (SensorContribution("flow", 31.5, 30.0, 1.0, 2.0, "weak", **trend),)
    return make_alert(id=f"drift-{asset}", asset=asset, kind="drift", summary="flow is drifting", sensors=sensors)


def make_group_silence(*assets):
    fields = {"sensors": (), "tier": None, "score": None, "model": None}
    return make_alert(id="group", asset="*", kind="silence", assets=assets, summary="2 fell silent", **fields)


def extract_text(page):
    """Return the text of the HTML `page`, with each run of tags and spaces as one space."""
    return html.unescape(re.sub(r"(<style>.*?</style>|<[^>]*>|\s)+", " ", page, flags=re.DOTALL))
