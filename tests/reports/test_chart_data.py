import json

import numpy as np

from worker.monitoring.backtesting.simulation import START
from worker.readings import SECOND
from worker.reports.chart_data import build_score_chart, build_sensor_chart, encode_chart


def test_score_chart_keeps_one_spike_among_a_million_rows_and_stays_small():
    times = START + SECOND * np.arange(10**6)
    scores = np.full(10**6, 0.5)
    scores[654_321] = 3
    chart = build_score_chart("Score", times, scores)
    assert chart.x[chart.lines[0].values.index(3)] == times[654_321] / 1000
    assert len(encode_chart(chart)) < 30_000


def test_sensor_chart_resolves_a_small_range_far_from_zero():
    values = 1e6 + np.array([0.001, 0.002, 0.004])
    assert build_sensor_chart("", np.arange(3), values).lines[0].values == values.tolist()


def test_encode_chart_gives_valid_json_that_cannot_close_its_element():
    values = np.array([np.nan, np.inf, -np.inf])
    text = encode_chart(build_sensor_chart("</script><!--", np.arange(3), values))
    assert "<" not in text
    assert json.loads(text)["title"] == "</script><!--"
    assert json.loads(text)["lines"][0]["values"] == [None, 1e100, -1e100]
