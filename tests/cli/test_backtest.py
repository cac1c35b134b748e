"""`plantwatch backtest`."""

import csv
import json
import re
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

from tests.support.records import make_scores, write_records
from worker.cli.main import main
from worker.monitoring.backtesting.simulation import SENSORS, START, inject_fault, simulate_pump
from worker.monitoring.config import TrainingConfig
from worker.monitoring.training.trainer import train_model
from worker.readings import SECOND, Readings, concatenate_readings, to_datetime
from worker.store import database, models

TRAINING_ROW_COUNT = 3000
PREVIOUS_SCORES = "time,status,score,incdgof,tier,alarm,top_sensor\n"
HISTORY = simulate_pump("pump", TRAINING_ROW_COUNT)
FAULTY_READINGS = inject_fault(
    simulate_pump("pump", 1500, 1, START + TRAINING_ROW_COUNT * SECOND), "flow", 700, 800, -20
)


def format_row_time(row):
    """Return the timestamp of a row of FAULTY_READINGS, in ISO 8601."""
    return f"{to_datetime(START + (TRAINING_ROW_COUNT + row) * SECOND):%Y-%m-%dT%H:%M:%SZ}"


def write_export(name, *fleet_readings, has_asset_column=False, sensors=SENSORS):
    with Path(name).open("w", newline="") as file:
        writer = csv.writer(file)
        writer.writerow(["time", *["asset"] * has_asset_column, *sensors])
        for readings in fleet_readings:
            for time, values in zip(readings.times, readings.values.tolist(), strict=True):
                writer.writerow([to_datetime(time).isoformat(), *[readings.asset] * has_asset_column, *values])


def read_scores():
    with Path("out/scores.csv").open(newline="") as file:
        return list(csv.DictReader(file))


def read_alerts():
    return [json.loads(line) for line in Path("out/alerts.jsonl").read_text().splitlines()]


def read_summaries():
    return json.loads(Path("out/summary.json").read_text())["assets"]


def read_charts(path="out/report.html"):
    return list(map(json.loads, re.findall(r'<script type="application/json">(.*?)</script>', Path(path).read_text())))


def read_page_text(path="out/report.html"):
    """Return the text of a page, without its tags, scripts and styles."""
    return " ".join(re.sub(r"(?s)<(script|style).*?</\1>|<.*?>", " ", Path(path).read_text()).split())


@pytest.fixture
def run_backtest(tmp_path, monkeypatch, capsys):
    """A function that runs the command in a directory with pump.csv and train.csv, and returns its output."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.delenv("PLANTWATCH_DB", raising=False)
    write_export("pump.csv", FAULTY_READINGS)
    write_export("train.csv", HISTORY)

    def run_command(arguments, exit_code=0):
        monkeypatch.setattr(sys, "argv", ["plantwatch", "backtest", "--out", "out", *arguments.split()])
        with pytest.raises(SystemExit) as exit_info:
            main()
        output = "".join(capsys.readouterr())
        assert exit_info.value.code == exit_code, output
        return output

    return run_command


def test_every_reading_has_a_score_row_and_fault_has_one_episode(run_backtest):
    assert "1 process episode" in run_backtest("pump.csv --train train.csv")
    rows = read_scores()
    assert list(rows[0]) == ["time", "status", "score", "incdgof", "tier", "alarm", "top_sensor"]
    assert [row["time"] for row in rows] == [format_row_time(row) for row in range(len(FAULTY_READINGS))]
    assert all(row["top_sensor"] in SENSORS for row in rows)
    assert {(row["status"], row["alarm"], row["top_sensor"]) for row in rows[705:800]} == {("anomalous", "1", "flow")}
    assert {row["alarm"] for row in rows[:700] + rows[900:]} == {"0"}
    assert [alert["event"] for alert in read_alerts() if alert["event"] in ("raised", "cleared")] == [
        "raised",
        "cleared",
    ]


def test_backtest_writes_four_files_and_no_database(run_backtest):
    run_backtest("pump.csv --train train.csv")
    written = sorted(path.name for path in Path().rglob("*") if path.name not in ("pump.csv", "train.csv", "out"))
    assert written == ["alerts.jsonl", "report.html", "scores.csv", "summary.json"]


@pytest.mark.usefixtures("run_backtest")
def test_backtest_of_files_loads_neither_sql_nor_kafka():
    script = (
        "import sys; from worker.cli.main import app;"
        "app(['backtest', 'pump.csv', '--train', 'train.csv'], standalone_mode=False); print(*sys.modules)"
    )
    modules = set(
        subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=True).stdout.split()
    )
    assert "worker.services.backtesting" in modules
    assert not modules & {"sqlalchemy", "confluent_kafka", "worker.monitoring.training.gates"}


def test_report_charts_actual_and_expected_and_is_self_contained(run_backtest):
    run_backtest("pump.csv --train train.csv")
    report = Path("out/report.html").read_text()
    score_chart, flow_chart, *_ = read_charts()
    assert [mark["style"] for mark in score_chart["marks"]] == [read_summaries()[0]["tier"]]
    assert (flow_chart["title"], [line["label"] for line in flow_chart["lines"]]) == ("flow", ["actual", "expected"])
    actual, expected = flow_chart["lines"]
    is_outside_band = np.abs(np.subtract(actual["values"], expected["values"])) > expected["band"]
    rows = (np.array(flow_chart["x"]) * 1000 - FAULTY_READINGS.times[0]) / SECOND
    is_faulty = (rows >= 700) & (rows < 800)
    assert is_outside_band[is_faulty].all()
    assert is_outside_band[~is_faulty].mean() < 0.1
    assert not re.search(r" src=|url\(|@import|href=\"http", report)


def test_summary_describes_the_whole_episode(run_backtest):
    readings = inject_fault(FAULTY_READINGS, "motor_temp", 790, 1500, 200)
    write_export("pump.csv", readings)
    assert "Worst: motor_temp is" in run_backtest("pump.csv --train train.csv --no-compare-budgets")
    [episode] = read_summaries()[0]["episode_details"]
    assert [episode[name]["sensors"][0]["name"] for name in ("onset", "peak", "present")] == [
        "flow",
        "motor_temp",
        "motor_temp",
    ]
    assert {"flow", "motor_temp"} <= {involvement["sensor"]["name"] for involvement in episode["involved"]}
    assert episode["present"]["time"] > episode["alerts"][-1]["time"]
    assert [chart["title"] for chart in read_charts()[1:3]] == ["motor_temp", "flow"]


def test_lasting_offset_is_reported_as_drift(run_backtest):
    readings = simulate_pump("pump", 4000, 0, START, 600 * SECOND)
    write_export("pump.csv", inject_fault(readings, "vibration", 3200, 4000, 20))
    output = run_backtest(f"pump.csv --train-until {to_datetime(readings.times[3000]):%FT%TZ} --no-compare-budgets")
    [summary] = read_summaries()
    process, drift = summary["episode_details"]
    assert (process["continued_by"], drift["kind"], drift["ended"]) == (drift["id"], "drift", None)
    assert summary["result"]["in_alarm"] < 0.3 < 0.75 < summary["result"]["flagged"]
    assert "1 drift episode" in output
    assert "Drifting sensor" in read_page_text()


def test_report_charts_the_rate_of_a_counter(run_backtest):
    readings = concatenate_readings([HISTORY, simulate_pump("pump", 500, 1, FAULTY_READINGS.times[0])])
    rates = np.random.default_rng(0).normal(10, 0.2, len(readings))
    rates[-200:-100] *= 2
    readings.values[:, -1] = np.cumsum(rates)
    write_export("pump.csv", readings, sensors=[*SENSORS[:-1], "total"])
    run_backtest(f"pump.csv --train-until {format_row_time(0)} --no-compare-budgets")
    actual, expected = next(chart["lines"] for chart in read_charts() if chart["title"] == "total, per hour")
    assert max(filter(None, actual["values"])) == pytest.approx(20 * 3600, rel=0.1)
    assert max(filter(None, expected["values"])) == pytest.approx(10 * 3600, rel=0.1)


def test_train_until_equals_separate_training_file(run_backtest):
    run_backtest("pump.csv --train train.csv")
    expected = read_scores(), read_alerts()
    write_export("pump.csv", HISTORY, FAULTY_READINGS)
    run_backtest(f"pump.csv --train-until {format_row_time(0)}")
    assert (read_scores(), read_alerts()) == expected


def test_work_order_in_training_range_is_excluded_and_not_counted(run_backtest):
    write_export("pump.csv", inject_fault(HISTORY, "flow", 1000, 2000, -20), FAULTY_READINGS)
    Path("orders.csv").write_text(
        f"start,end\n{format_row_time(-2000)},{format_row_time(-1000)}\n{format_row_time(700)},{format_row_time(800)}\n"
    )
    run_backtest(f"pump.csv --train-until {format_row_time(0)} --labels orders.csv")
    assert [fault["result"] for fault in read_summaries()[0]["faults"]] == ["caught"]
    [unused_fault] = json.loads(Path("out/summary.json").read_text())["unused_faults"]
    assert unused_fault["reason"] == "in the training range"
    assert "Learnt 8 sensors from 1,999 of 3,000" in read_summaries()[0]["training"][0]


def test_work_orders_get_warning_times(run_backtest):
    orders = [(100, 150, "oil"), (760, 900, "strainer"), (1000, 1100, "seal"), (9000, 9100, "later")]
    Path("orders.csv").write_text(
        "asset,start,end,description\n"
        + "".join(
            f"pump,{format_row_time(first)},{format_row_time(last)},{description}\n"
            for first, last, description in orders
        )
    )
    output = run_backtest("pump.csv --train train.csv --labels orders.csv")
    assert "0 of 3 faults caught, 1 false episode, 1 fault not scored. 1 fault began in an open episode" in output
    output = run_backtest("pump.csv --train train.csv --labels orders.csv --lead 2m")
    assert re.search(r"\d% in alarm, 1 of 3 faults caught, 0 false episodes", output)
    faults = read_summaries()[0]["faults"]
    assert [fault["result"] for fault in faults] == ["missed", "caught", "missed", "not scored"]
    assert 57 <= faults[1]["warning_seconds"] <= 60
    assert re.search(r"caught with [\d.]+% of all time in alarm (5\d|60) s before", read_page_text())
    run_backtest("pump.csv --train train.csv --labels orders.csv --lead 5m")
    assert 297 <= read_summaries()[0]["faults"][2]["warning_seconds"] <= 300


def test_compared_budget_equals_backtest_with_that_budget(run_backtest):
    write_export("pump.csv", inject_fault(FAULTY_READINGS, "current", 900, 1500, 4, ramp=True))
    Path("labels.csv").write_text(
        "time,anomaly\n" + "".join(f"{format_row_time(row)},{row // 900}\n" for row in range(1500))
    )
    run_backtest("pump.csv --train train.csv --labels labels.csv")
    [default_summary] = read_summaries()
    run_backtest("pump.csv --train train.csv --labels labels.csv --budget 30")
    assert default_summary["budgets"][-1] == read_summaries()[0]["result"]
    assert default_summary["budgets"][-1]["in_alarm"] > default_summary["result"]["in_alarm"]


def test_paper_method_scores_by_incdgof_alone(run_backtest):
    run_backtest("pump.csv --train train.csv --method paper")
    ratios = [float(row["score"]) / float(row["incdgof"]) for row in read_scores() if float(row["incdgof"])]
    assert max(ratios) == pytest.approx(min(ratios))


def test_gap_raises_one_silence_and_repeated_reading_is_unscored(run_backtest):
    write_export("pump.csv", FAULTY_READINGS.select_rows(np.r_[:100, 99, 400:600]))
    run_backtest("pump.csv --train train.csv")
    assert [(alert["kind"], alert["event"]) for alert in read_alerts()] == [
        ("silence", "raised"),
        ("silence", "cleared"),
    ]
    assert list(read_scores()[100].values()) == [format_row_time(99), "unscored", "", "", "", "0", ""]


def test_overlap_with_training_range_is_reported(run_backtest):
    assert "look healthier" in run_backtest("train.csv --train train.csv")
    assert "look healthier" in Path("out/report.html").read_text()
    write_export("pump.csv", simulate_pump("pump", 100, 1))
    assert "look healthier" not in run_backtest("pump.csv --train train.csv")


def rename_asset(readings, asset):
    return Readings(asset, readings.sensors, readings.times, readings.values)


def test_fleet_is_ranked_and_untrained_asset_is_reported_unscored(run_backtest):
    healthy = simulate_pump("a", 1500, 1, START + TRAINING_ROW_COUNT * SECOND)
    fleet_readings = [
        healthy,
        rename_asset(FAULTY_READINGS, "b"),
        rename_asset(inject_fault(healthy, "flow", 700, 900, -200), "c"),
        rename_asset(FAULTY_READINGS, "d"),
    ]
    write_export("fleet.csv", *fleet_readings, has_asset_column=True)
    write_export("train.csv", *(rename_asset(HISTORY, name) for name in "abc"), has_asset_column=True)
    assert "d: nothing was scored (no model)" in run_backtest("fleet.csv --train train.csv")
    assert [summary["asset"] for summary in read_summaries()] == ["c", "b", "d", "a"]
    assert [row["asset"] for row in read_scores()] == [name for name in "abcd" for _ in range(1500)]
    links = re.findall(r'href="(assets/.*?)"', Path("out/report.html").read_text())
    assert [re.search("<h1>Backtest of (.)", Path("out", link).read_text())[1] for link in links] == list("cbda")


def test_fleet_accounts_for_every_asset_and_work_order(run_backtest):
    healthy = simulate_pump("pump", TRAINING_ROW_COUNT + 1000)
    row_counts = {"pump-1": len(healthy), "stops-early": TRAINING_ROW_COUNT + 100, "stopped": TRAINING_ROW_COUNT}
    fleet_readings = [rename_asset(healthy.select_rows(slice(count)), name) for name, count in row_counts.items()]
    blank = Readings("blank", SENSORS, healthy.times, np.full_like(healthy.values, np.nan))
    write_export("fleet.csv", *fleet_readings, blank, has_asset_column=True)
    Path("orders.csv").write_text(
        "asset,start\n"
        + "".join(f"{name},{format_row_time(500)}\n" for name in ("Pump 1", "Stops early", "stopped", "fan"))
    )
    output = run_backtest(f"fleet.csv --train-until {format_row_time(0)} --labels orders.csv --no-compare-budgets")
    stopped, blank_summary, stops_early, complete = read_summaries()
    assert (blank_summary["asset"], blank_summary["scored"]) == ("blank", 0)
    summaries = (stopped, stops_early, complete)
    assert [summary["faults"][0]["result"] for summary in summaries] == ["not scored", "not scored", "missed"]
    assert (stopped["asset"], stopped["readings"], complete["coverage"]) == ("stopped", 0, 1)
    assert (stops_early["episodes"], round(stops_early["coverage"], 2)) == ({"silence": 1}, 0.1)
    assert "1 known fault of fan not counted" in output
    assert re.search(r"stopped not scored .* stops-early silent .* pump-1 normal .* fan", read_page_text())

    run_backtest("pump.csv --train train.csv")
    assert not Path("out/assets").exists()


def test_scheduled_retraining_puts_a_promoted_model_in_use(run_backtest):
    later_fault = inject_fault(simulate_pump("pump", 3400, 1, FAULTY_READINGS.times[0]), "flow", 3200, 3300, -20)
    write_export("pump.csv", later_fault)
    assert "Retraining: 1 promoted" in run_backtest("pump.csv --train train.csv --retrain-every 50m")
    [run] = read_summaries()[0]["retraining"]
    assert (run["time"], [gate["name"] for gate in run["gates"]][:1]) == (format_row_time(3000), ["false alarms"])
    assert {alert["model"] for alert in read_alerts()} == {2}
    assert "promoted 2 it passed every gate" in read_page_text()


def test_special_characters_are_escaped_in_paths_html_and_csv(run_backtest):
    names = ["../x", "<script>", "=1+1", "'; --"]
    sensors = ["@SUM(1)", "=<script>", *SENSORS[2:]]
    write_export(
        "fleet.csv",
        *(rename_asset(concatenate_readings([HISTORY, FAULTY_READINGS]), name) for name in names),
        has_asset_column=True,
        sensors=sensors,
    )
    run_backtest(f"fleet.csv --train-until {format_row_time(0)}")
    assert (
        {summary["asset"] for summary in read_summaries()} == {alert["asset"] for alert in read_alerts()} == set(names)
    )
    pages = list(Path().rglob("*.html"))
    assert sorted(str(page.parent) for page in pages) == ["out", *["out/assets"] * 4]
    assert all("<script>" not in (text := page.read_text()) and "&lt;script&gt;" in text for page in pages)
    cells = {row[column] for row in read_scores() for column in ("asset", "top_sensor")}
    assert {"'=1+1", "'=<script>", "'@SUM(1)", "../x"} <= cells


def test_stored_readings_and_models_are_used_without_writing(run_backtest, sqlite_url):
    run_backtest("pump.csv --train train.csv")
    file_scores = read_scores()
    engine = database.connect(sqlite_url)
    for training in (TrainingConfig(method="paper"), TrainingConfig()):
        models.save_model(engine, "pump", train_model(HISTORY, training))
    write_records(engine, [make_scores(concatenate_readings([HISTORY, FAULTY_READINGS]), "no model")])
    engine.dispose()
    database_content = Path("plantwatch.db").read_bytes()

    for model_arguments in (
        f"--model 2 --from {format_row_time(0)}",
        f"--train-until {format_row_time(0)}",
        "pump.csv --model 2",
    ):
        run_backtest(f"--asset pump {model_arguments} --until {format_row_time(1000)} --db {sqlite_url}")
        assert read_scores() == file_scores[:1000]
    assert {alert["model"] for alert in read_alerts()} == {2}
    run_backtest(f"--from {format_row_time(0)} --db {sqlite_url}")
    assert [row["score"] for row in read_scores()] != [row["score"] for row in file_scores]
    assert sqlite_url not in read_page_text()
    assert Path("plantwatch.db").read_bytes() == database_content
    assert not Path("plantwatch.db-wal").exists() or not Path("plantwatch.db-wal").stat().st_size


@pytest.mark.parametrize(
    ("arguments", "expected_message"),
    [
        ("pump.csv", "one of --train FILE, --train-until DATE"),
        ("pump.csv --train train.csv --train-until 2026-01-01", "one of --train FILE, --train-until DATE"),
        ("pump.csv --model 1 --budget 3", "keeps its own settings"),
        ("pump.csv --train-until 2030-01-01", "the file runs from 2026-01-01 00:50:00"),
        ("pump.csv --train-until 2020-01-01", "give a later --train-until"),
        ("pump.csv --train other.csv", "name the columns alike"),
        ("pump.csv --train train.csv --lead soon", "such as 30m"),
        ("pump.csv --train train.csv --retrain-every 0d", "must be longer than 0"),
        ("pump.csv --train train.csv --asset fan-*", "there are pump"),
        ("pump.csv --train train.csv --out train.csv", "give a directory"),
        ("out/scores.csv --train train.csv", "give another --out"),
        ("--train train.csv", "give a FILE"),
    ],
)
def test_invalid_arguments_print_a_hint_and_keep_previous_results(run_backtest, arguments, expected_message):
    write_export("other.csv", HISTORY, sensors=[f"{name}_2" for name in SENSORS])
    Path("out").mkdir()
    Path("out/scores.csv").write_text(PREVIOUS_SCORES)
    assert expected_message in run_backtest(arguments, exit_code=2).splitlines()[-1]
    assert [path.read_text() for path in Path("out").iterdir()] == [PREVIOUS_SCORES]


def test_backtest_equals_live_worker(run_backtest, deployment):
    readings = inject_fault(FAULTY_READINGS, "vibration", 1000, 1300, 40, ramp=True)
    readings.values[100:400, 2] = readings.values[100, 2]  # stuck
    readings.values[500:520, 4] = np.nan
    write_export("pump.csv", readings.select_rows(np.r_[:600, 599:1500]))
    run_backtest("pump.csv --train train.csv")
    assert {alert["kind"] for alert in read_alerts()} == {"process", "sensor"}

    assert deployment.run_command("train", "train.csv", "--asset", "pump").returncode == 0
    assert deployment.run_command("replay", "pump.csv", "--topic", deployment.sensor_topic).returncode == 0
    worker = deployment.start_worker("--agents", "scorer", alerting={"silence": 3600})
    worker.wait_until(lambda: len(deployment.read_messages("scores")) == 1501, "the scores")
    fields = ("time", "status", "score", "incdgof", "tier")
    numbers = [{name: float(row[name]) for name in ("score", "incdgof") if row[name]} for row in read_scores()]
    expected_scores = [
        {name: row[name] or None for name in fields} | values
        for row, values in zip(read_scores(), numbers, strict=True)
    ]
    assert [{name: score[name] for name in fields} for score in deployment.read_json("scores")] == expected_scores
    worker.wait_until(lambda: len(deployment.read_messages("alerts")) >= len(read_alerts()), "the alerts")
    assert deployment.read_json("alerts") == read_alerts()
