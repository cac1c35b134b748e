"""Tracking of an asset's open episodes, and the alerts for their transitions."""

import hashlib
import math
from collections.abc import Callable, Container, Sequence

from msgspec.structs import replace

from worker.formatting import format_duration, format_list
from worker.monitoring.messages import Alert, AlertKind, SensorContribution
from worker.monitoring.model import Model
from worker.monitoring.scoring.episode_history import get_blamed_sensors
from worker.monitoring.scoring.sensor_faults import IMPOSSIBLE, MISSING, NO_VALUES, RECOVERED, STUCK, UNIT_MISMATCH
from worker.monitoring.scoring.state import AssetState, OpenEpisode
from worker.readings import Float64Array, to_datetime

MAX_SENSORS_PER_ALERT = 10
MAX_SENSORS_PER_SUMMARY = 3
MAX_OPEN_EPISODES = 32  # from this count, a failing sensor joins an open episode with the same cause

# Causes are hashed into episode ids and stored in the state, so their text must not change.
RATE_CAUSE = "rate"
KIND_AND_CAUSE_BY_FAULT: frozendict[int, tuple[AlertKind, str]] = frozendict(
    {
        STUCK: ("sensor", "stuck"),
        MISSING: ("sensor", "dropped out"),
        IMPOSSIBLE: ("sensor", "impossible value"),
        NO_VALUES: ("input", "no values in the readings"),
        UNIT_MISMATCH: ("input", "in another unit than in training"),
    }
)


def compute_episode_id(asset: str, kind: AlertKind, started: int, detail: str = "") -> str:
    """Return a deterministic id, so that a replay of the same readings gives the same episodes."""
    return hashlib.blake2b(repr((asset, kind, int(started), detail)).encode(), digest_size=12).hexdigest()


class EpisodeTracker:
    """A mutable copy of a state's open episodes, which collects the alerts of one step."""

    def __init__(self, state: AssetState) -> None:
        self._asset = state.asset
        self._model_version = state.model_version
        self.open_episodes = list(state.open_episodes)
        self.alerts: list[Alert] = []

    def raise_episode(
        self,
        kind: AlertKind,
        cause: str,
        start_time: int,
        time: int,
        summary: str,
        contributions: Sequence[SensorContribution] = (),
    ) -> None:
        """Open an episode. The sensors in `contributions`, if any, keep it open until they are released."""
        sensors = tuple(contribution.name for contribution in contributions)
        detail = f"{cause} {sensors[0]}" if sensors else cause
        alert = self.build_alert(kind, detail, start_time, time, summary, contributions)
        self.open_episodes.append(OpenEpisode(alert, cause, sensors))
        self.alerts.append(alert)

    def get_episode(self, kind: AlertKind) -> OpenEpisode | None:
        """Return the open episode of `kind`, which is `process` or `drift`: an asset has at most one of each."""
        return next((episode for episode in self.open_episodes if episode.alert.kind == kind), None)

    def store_episode(self, episode: OpenEpisode) -> None:
        """Replace the open episode that has the same kind as `episode`, which is `process` or `drift`."""
        self.open_episodes = [other for other in self.open_episodes if other.alert.kind != episode.alert.kind]
        self.open_episodes.append(episode)

    def send_alert(self, episode: OpenEpisode, alert: Alert) -> None:
        """Add `alert`, which describes the open `process` or `drift` episode, and store what it has reported."""
        blamed_sensors = [sensor.name for sensor in get_blamed_sensors(alert.sensors)]
        self.store_episode(
            replace(
                episode,
                alert=alert,
                reported_sensors=tuple(dict.fromkeys([*episode.reported_sensors, *blamed_sensors])),
                leading_sensors=tuple(dict.fromkeys([*episode.leading_sensors, blamed_sensors[0]])),
            )
        )
        self.alerts.append(replace(alert, history=episode.history))

    def clear_episodes(
        self, predicate: Callable[[OpenEpisode], bool], time: int, summary: str, continued_by: str | None = None
    ) -> None:
        """Clear the episodes that satisfy `predicate`, at `time` or at their latest alert if that is later."""
        for episode in list(filter(predicate, self.open_episodes)):
            self.open_episodes.remove(episode)
            clear_time = max(to_datetime(time), episode.alert.time)
            alert = replace(episode.alert, event="cleared", time=clear_time, model=self._model_version, summary=summary)
            self.alerts.append(replace(alert, history=episode.history, continued_by=continued_by))

    def clear_all_episodes(self, time: int, summary: str) -> None:
        self.clear_episodes(lambda _: True, time, summary)

    def release_sensors(self, sensors: Container[str], time: int, reason: str) -> None:
        """Remove `sensors` from the episodes that they keep open, and clear each episode that has none left."""
        for episode in [episode for episode in self.open_episodes if episode.sensors]:
            if remaining_sensors := tuple(name for name in episode.sensors if name not in sensors):
                self.open_episodes[self.open_episodes.index(episode)] = replace(episode, sensors=remaining_sensors)
            else:
                summary = f"{format_list(episode.sensors, MAX_SENSORS_PER_SUMMARY)}: {reason}"
                self.clear_episodes(episode.__eq__, time, summary)

    def record_unknown_sensors(self, values_by_name: dict[str, float], time: int) -> None:
        """Add one notice for tags that are not in the model."""
        names = list(values_by_name)
        contributions = [_build_unscored_contribution(name, values_by_name[name], len(names)) for name in names]
        summary = (
            f"{format_list(names, MAX_SENSORS_PER_SUMMARY)}: "
            "not in the model, so recorded for the next training but not scored"
        )
        alert = self.build_alert("input", f"unknown {names[0]}", time, time, summary, contributions)
        self.alerts.append(replace(alert, notice=True))

    def record_sensor_transitions(
        self, model: Model, transitions: Sequence[int], values: Float64Array, time: int
    ) -> None:
        """Apply one reading's fault `transitions` (m + c,). Sensors with the same new fault share an episode."""
        recovered_sensors = {
            name for name, transition in zip(model.sensors, transitions, strict=True) if transition == RECOVERED
        }
        self.release_sensors(recovered_sensors, time, "reading soundly again")
        for fault, (kind, cause) in KIND_AND_CAUSE_BY_FAULT.items():
            columns = [column for column, transition in enumerate(transitions) if transition == fault]
            if not columns:
                continue
            names = [model.sensors[column] for column in columns]
            same_cause_indices = [index for index, episode in enumerate(self.open_episodes) if episode.cause == cause]
            if same_cause_indices and len(self.open_episodes) >= MAX_OPEN_EPISODES:
                episode = self.open_episodes[same_cause_indices[-1]]
                self.open_episodes[same_cause_indices[-1]] = replace(episode, sensors=(*episode.sensors, *names))
                continue
            contributions = [
                _build_unscored_contribution(model.sensors[column], values[column], len(columns)) for column in columns
            ]
            value_text = ""
            if len(columns) == 1 and contributions[0].value is not None:
                observed_min = model.sensor_statistics.observed_min[columns[0]]
                observed_max = model.sensor_statistics.observed_max[columns[0]]
                value_text = f" (reads {contributions[0].value:.6g}, was {observed_min:.4g} to {observed_max:.4g})"
            summary = f"{format_list(names, MAX_SENSORS_PER_SUMMARY)}: {cause}{value_text}; left out of the score"
            self.raise_episode(kind, cause, time, time, summary, contributions)

    def record_rate_change(self, model: Model, interval: int, time: int) -> None:
        """Clear the rate episode if one is open, and otherwise raise one for the live `interval` in microseconds."""
        if any(episode.cause == RATE_CAUSE for episode in self.open_episodes):
            summary = "readings come at the trained rate again"
            self.clear_episodes(lambda episode: episode.cause == RATE_CAUSE, time, summary)
        else:
            summary = (
                f"readings come every {format_duration(interval)}, but the model learnt from one every "
                f"{format_duration(model.sample_interval)}: retrain at the live rate"
            )
            self.raise_episode("input", RATE_CAUSE, time, time, summary)

    def record_clock_return(self, clock_offset: int, time: int) -> None:
        """Add a notice for a clock that was `clock_offset` microseconds ahead until the reading at `time`."""
        summary = f"the sender's clock was {format_duration(clock_offset)} ahead, and is correct again"
        self.alerts.append(replace(self.build_alert("input", "clock", time, time, summary, ()), notice=True))

    def build_alert(
        self,
        kind: AlertKind,
        detail: str,
        start_time: int,
        time: int,
        summary: str,
        contributions: Sequence[SensorContribution],
    ) -> Alert:
        """Return a `raised` alert without a score. `detail` distinguishes the ids of episodes with the same start."""
        return Alert(
            id=compute_episode_id(self._asset, kind, start_time, detail),
            event="raised",
            kind=kind,
            asset=self._asset,
            started=to_datetime(start_time),
            time=to_datetime(time),
            score=None,
            incdgof=None,
            tier=None,
            model=self._model_version,
            summary=summary,
            sensors=tuple(contributions[:MAX_SENSORS_PER_ALERT]),
        )


def _build_unscored_contribution(name: str, value: float, sensor_count: int) -> SensorContribution:
    """Return the entry of one of `sensor_count` sensors that share an alert equally and have no score."""
    return SensorContribution(
        name=name,
        value=float(value) if math.isfinite(value) else None,
        expected=None,
        share=1 / sensor_count,
        factor=0.0,
        tier=None,
    )
