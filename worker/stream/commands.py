"""The commands topic. Operators write to it, and every worker reads all of it."""

import msgspec
import structlog
from confluent_kafka import KafkaError

from worker.errors import FatalError, TransientError
from worker.monitoring.messages import Command
from worker.monitoring.overrides import OverrideRegistry
from worker.settings import Settings
from worker.stream.kafka.clients import REQUEST_TIMEOUT_SECONDS, create_producer
from worker.stream.kafka.errors import classify_kafka_error
from worker.stream.kafka.metadata import fetch_cluster_metadata
from worker.stream.kafka.reader import TopicReader

log = structlog.get_logger()


def send_command(settings: Settings, command: Command) -> None:
    """Publish `command`, and return once Kafka has acknowledged it. Raises TransientError or FatalError otherwise."""
    topic = settings.get_topic_name("commands")
    if topic not in fetch_cluster_metadata(settings).topics:
        raise FatalError(f"topic {topic} does not exist: start a worker with `plantwatch run` first")
    delivery_errors: list[KafkaError | None] = []
    producer = create_producer(settings)
    producer.produce(
        topic,
        msgspec.json.encode(command),
        command.asset,
        partition=0,
        on_delivery=lambda error, _: delivery_errors.append(error),
    )
    if producer.flush(REQUEST_TIMEOUT_SECONDS):
        raise TransientError(f"Kafka did not acknowledge the command within {REQUEST_TIMEOUT_SECONDS:g} s")
    if error := delivery_errors[0]:
        raise classify_kafka_error(error)


class CommandLog:
    """Every valid command with its offset, and the overrides that result. The constructor reads the whole topic."""

    def __init__(self, reader: TopicReader) -> None:
        self.overrides = OverrideRegistry()
        self.commands: list[tuple[int, Command]] = []
        self._reader = reader
        self._commands_by_id: dict[str, Command] = {}
        self.refresh()

    def refresh(self) -> None:
        """Apply the commands that have arrived, without blocking. An invalid or repeated one is skipped."""
        for message in self._reader.read_available():
            try:
                command = msgspec.json.decode(message.value() or b"", type=Command)
                if _is_repeat(command, self._commands_by_id.get(command.id)):
                    continue
                self.overrides.apply_command(command)
            except (ValueError, msgspec.DecodeError, RecursionError) as error:
                log.error("command ignored", offset=message.offset(), problem=str(error))
            else:
                self._commands_by_id[command.id] = command
                self.commands.append((message.offset() or 0, command))

    def close(self) -> None:
        self._reader.close()


def _is_repeat(command: Command, earlier: Command | None) -> bool:
    """A retried request may reach another worker, which builds the same command at a later time."""
    if earlier is None or (earlier.episode and earlier.episode.id) != (command.episode and command.episode.id):
        return False
    return earlier == msgspec.structs.replace(command, time=earlier.time, until=earlier.until, episode=earlier.episode)


def open_command_log(settings: Settings) -> CommandLog:
    return CommandLog(TopicReader(settings, settings.get_topic_name("commands")))
