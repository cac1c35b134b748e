"""The course of a process or drift episode: its onset, its peak, its present state and every sensor that was blamed."""

from msgspec.structs import replace

from worker.monitoring.messages import EpisodeHistory, EpisodeSnapshot, SensorContribution, SensorInvolvement

MAX_INVOLVED_SENSORS = 32


def get_blamed_sensors(sensors: tuple[SensorContribution, ...]) -> list[SensorContribution]:
    """Return the first sensor, and each other one that would alarm by itself."""
    return [sensor for rank, sensor in enumerate(sensors) if rank == 0 or sensor.factor > 1]


def extend_history(history: EpisodeHistory | None, snapshot: EpisodeSnapshot) -> EpisodeHistory:
    """Return `history` with `snapshot` as its present state. None starts a history."""
    history = history or EpisodeHistory(onset=snapshot, peak=snapshot, present=snapshot, involved=())
    involvements = {involvement.sensor.name: involvement for involvement in history.involved}
    for sensor in get_blamed_sensors(snapshot.sensors):
        if involvement := involvements.get(sensor.name):
            if sensor.factor > involvement.sensor.factor:
                involvement = replace(involvement, peak=snapshot.time, sensor=sensor)
            involvements[sensor.name] = replace(involvement, last=snapshot.time)
        elif len(involvements) < MAX_INVOLVED_SENSORS:
            time = snapshot.time
            involvements[sensor.name] = SensorInvolvement(first=time, last=time, peak=time, sensor=sensor)
    peak = snapshot if snapshot.score > history.peak.score else history.peak
    return replace(history, peak=peak, present=snapshot, involved=tuple(involvements.values()))
