"""A seeded workload whose messages exercise every path through the worker."""

from dataclasses import dataclass
from functools import cache
from itertools import batched, chain, zip_longest

import numpy as np

from worker.monitoring.backtesting.simulation import SENSORS, START, inject_fault, simulate_pump
from worker.monitoring.config import TrainingConfig
from worker.monitoring.training.trainer import train_model
from worker.readings import HOUR, SECOND
from worker.stream.serialization import encode_readings

SAMPLE_INTERVAL = SECOND // 2  # gives audit windows of ten minutes
SEGMENT_LENGTH = 1000  # readings of one asset that are generated at a time
BURST_LENGTH = 20  # readings of one asset that are sent consecutively
FINAL_LENGTH = 5
CLOCK_OFFSET = HOUR
MAX_DISORDER_ROW_COUNT = 10  # 5 seconds
MALFORMED_MESSAGE = b'{"asset": "cut short'


def simulate_history(seed=0):
    return simulate_pump("history", 6000, seed, START - 6000 * SAMPLE_INTERVAL, SAMPLE_INTERVAL)


@cache
def train_pump_model(seed=0):
    return train_model(simulate_history(seed), TrainingConfig())


@dataclass(frozen=True)
class Workload:
    """The first asset has no model. The second has a message key other than its name, so it is repartitioned.

    Assets are divided among `topic_count` topics. `has_time_faults` adds backfills, clock jumps and disorder.
    """

    asset_count: int
    segment_count: int
    seed: int = 0
    topic_count: int = 1
    has_time_faults: bool = False

    @property
    def asset_names(self):
        return [f"pump-{index}" for index in range(self.asset_count)]

    @property
    def end_time(self):
        return START + self.segment_count * SEGMENT_LENGTH * SAMPLE_INTERVAL

    @property
    def closed_time(self):
        """Every audit window that starts before this time closes, even one that a wrong clock has filled."""
        return self.end_time + CLOCK_OFFSET

    @property
    def duplicate_count(self):
        return self.asset_count * self.segment_count

    @property
    def reading_count(self):
        """Includes one duplicate per segment, and the final readings that close the audit windows."""
        return self.asset_count * (self.segment_count * (SEGMENT_LENGTH + 1) + FINAL_LENGTH)

    @property
    def malformed_count(self):
        return self.segment_count

    def generate_bursts(self):
        """Yield (topic index, key, values), with the assets' bursts interleaved. No disorder spans two bursts."""
        keys = ["gateway" if name == "pump-1" else name for name in self.asset_names]
        delayed_by_asset = [[] for _ in keys]
        for segment in range(self.segment_count):
            bursts_by_asset = []
            for asset_index, key in enumerate(keys):
                on_time, delayed = self._generate_segment(asset_index, segment)
                bursts = batched(on_time + delayed_by_asset[asset_index], BURST_LENGTH, strict=False)
                delayed_by_asset[asset_index] = delayed
                bursts_by_asset.append([(asset_index % self.topic_count, key, list(burst)) for burst in bursts])
            bursts_by_asset[segment % self.asset_count][segment % 40][2].append(MALFORMED_MESSAGE)
            yield from filter(None, chain.from_iterable(zip_longest(*bursts_by_asset)))
        for asset_index, name in enumerate(self.asset_names):
            final = simulate_pump(name, FINAL_LENGTH, self.seed, self.closed_time + HOUR, SAMPLE_INTERVAL)
            values = [*delayed_by_asset[asset_index], *encode_readings(final)]
            yield asset_index % self.topic_count, keys[asset_index], values

    def _generate_segment(self, asset_index, segment):
        """Return the encoded readings that are sent in this segment, and those that are sent one segment late."""
        rng = np.random.default_rng([self.seed, asset_index, segment])
        start_time = START + segment * SEGMENT_LENGTH * SAMPLE_INTERVAL
        readings = simulate_pump(
            f"pump-{asset_index}", SEGMENT_LENGTH, rng.integers(2**32), start_time, SAMPLE_INTERVAL
        )
        sensor = rng.choice(SENSORS)
        start_row = int(rng.integers(50, 400))
        scenario = (asset_index + segment) % 4
        time_fault = rng.choice(["backfill", "clock", "disorder", "none"]) if self.has_time_faults else "none"
        delayed_rows = slice(0, 0)
        if scenario == 0:  # long enough for its episode to be open when a failure is injected
            readings = inject_fault(readings, sensor, start_row, start_row + 500, rng.uniform(10, 60), ramp=segment % 2)
        elif scenario == 1:
            readings.values[start_row : start_row + 5, SENSORS.index(sensor)] = np.nan
        elif scenario == 2:  # late readings are not scored, so only an audit can find this fault
            delayed_rows = slice(start_row, start_row + 8)
            readings = inject_fault(readings, sensor, delayed_rows.start, delayed_rows.stop, 200)
        if time_fault == "clock" and scenario != 2:
            readings.times[start_row + 40 : start_row + 240] += CLOCK_OFFSET
        on_time = list(encode_readings(readings))
        delayed = on_time[delayed_rows]
        del on_time[delayed_rows]
        on_time.insert(start_row + 20, on_time[start_row + 19])
        if time_fault == "backfill":
            outage = on_time[450:650]
            live = on_time[700:900]
            on_time[450:900] = [*on_time[650:700], *chain.from_iterable(zip(outage, live, strict=True))]
        elif time_fault == "disorder":
            for start in range(500, 900, BURST_LENGTH):
                order = np.argsort(np.arange(BURST_LENGTH) + rng.uniform(0, MAX_DISORDER_ROW_COUNT, BURST_LENGTH))
                on_time[start : start + BURST_LENGTH] = [on_time[start + index] for index in order]
        return on_time, delayed
