"""Temporary Apache Kafka and PostgreSQL servers on loopback, for tests and benchmarks. Standard library only."""

import os
import pwd
import random
import secrets
import shutil
import signal
import socket
import subprocess
import sys
import tempfile
import time
import uuid
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any, Self

KAFKA_VERSION = "4.2.1"
POM = f"""<project><modelVersion>4.0.0</modelVersion>
<groupId>plantwatch</groupId><artifactId>broker</artifactId><version>1</version><dependencies>
<dependency><groupId>org.apache.kafka</groupId><artifactId>kafka_2.13</artifactId>
<version>{KAFKA_VERSION}</version></dependency>
<dependency><groupId>org.slf4j</groupId><artifactId>slf4j-simple</artifactId><version>1.7.36</version></dependency>
</dependencies></project>"""
# Reads the server's current PID from stdin. The pipe closes when this process exits, even on SIGKILL, and the script
# then stops the server and deletes its directory.
CLEANUP_SCRIPT = (
    'while read -r line; do pid=$line; done; [ -z "$pid" ] || {{ kill -{signal} "$pid"; sleep 2; }}; rm -rf "$0"'
)
LISTENER_PROTOCOLS = "CONTROLLER:PLAINTEXT,PLAINTEXT:PLAINTEXT,PROXIED:PLAINTEXT,SSL:SSL,SASL_SSL:SASL_SSL"
START_TIMEOUT_SECONDS = 180


class ServiceError(Exception):
    """A server is not installed, or did not start."""


class ServerProcess:
    """A context manager that runs a server in a temporary directory. `stop` and `start` keep its data and port."""

    ready_message: str  # logged once the server accepts connections
    stop_signal = signal.SIGKILL

    def __init__(self) -> None:
        self.port = find_free_port()
        self.user_options: dict[str, Any] = {}
        self.process: subprocess.Popen[bytes] | None = None

    def prepare_directory(self) -> list[str]:
        """Write the server's files into `self.directory`, and return the command that runs the server."""
        raise NotImplementedError

    def __enter__(self) -> Self:
        self.directory = Path(tempfile.mkdtemp(prefix=f"plantwatch-{type(self).__name__.lower()}-"))
        script = CLEANUP_SCRIPT.format(signal=int(self.stop_signal))
        self._cleanup_process = subprocess.Popen(
            ["sh", "-c", script, self.directory], stdin=subprocess.PIPE, text=True, start_new_session=True
        )
        try:
            self.command = self.prepare_directory()
            self.start()
        except BaseException:
            self.__exit__()
            raise
        return self

    def __exit__(self, *_: object) -> None:
        self.stop()
        self._cleanup_process.communicate()

    def start(self) -> None:
        log_path = self.directory / "log"
        with log_path.open("wb") as output:
            self.process = subprocess.Popen(self.command, stdout=output, **self._get_process_options())
        print(self.process.pid, file=self._cleanup_process.stdin, flush=True)
        deadline = time.monotonic() + START_TIMEOUT_SECONDS
        while self.ready_message not in (log := log_path.read_text(errors="replace")):
            if self.process.poll() is not None or time.monotonic() > deadline:
                raise ServiceError(f"{type(self).__name__} did not start:\n{log[-3000:]}")
            time.sleep(0.05)

    def stop(self, stop_signal: signal.Signals | None = None) -> None:
        """Stop the server with `stop_signal`. The default signal simulates a crash."""
        if self.process:
            self.process.send_signal(stop_signal or self.stop_signal)
            self.process.wait()
            self.process = None
            print(file=self._cleanup_process.stdin, flush=True)

    def run_command(self, *command: str) -> None:
        result = subprocess.run(command, stdout=subprocess.PIPE, text=True, **self._get_process_options())
        if result.returncode:
            raise ServiceError(f"{command[0]} failed:\n{result.stdout[-3000:]}")

    def _get_process_options(self) -> dict[str, Any]:
        return {
            "cwd": self.directory,
            "stdin": subprocess.DEVNULL,
            "stderr": subprocess.STDOUT,
            "start_new_session": True,  # so that Ctrl-C stops the command before the servers that it uses
            **self.user_options,
        }


class KafkaServer(ServerProcess):
    """One KRaft node. `listeners` names security protocols beyond PLAINTEXT; `ports` has the port of each.

    The listener PROXIED is plain text, and advertises `proxy_port`, from which the caller must forward to it.
    """

    ready_message = "Kafka Server started"

    def __init__(self, properties: dict[str, object] | None = None, listeners: tuple[str, ...] = ()) -> None:
        super().__init__()
        self.properties = properties or {}
        self.ports = {"PLAINTEXT": self.port} | {name: find_free_port() for name in ("CONTROLLER", *listeners)}
        self.address = f"127.0.0.1:{self.port}"
        self.proxy_port = find_free_port()
        self.cluster_id = uuid.uuid4().hex[:22]

    def prepare_directory(self) -> list[str]:
        advertised_ports = {name: self.proxy_port if name == "PROXIED" else port for name, port in self.ports.items()}
        properties = {
            "process.roles": "broker,controller",
            "node.id": 1,
            "listeners": format_listeners(self.ports),
            "advertised.listeners": format_listeners(advertised_ports),
            "controller.listener.names": "CONTROLLER",
            "listener.security.protocol.map": LISTENER_PROTOCOLS,
            "controller.quorum.voters": f"1@127.0.0.1:{self.ports['CONTROLLER']}",
            "log.dirs": self.directory / "data",
            "offsets.topic.replication.factor": 1,
            "offsets.topic.num.partitions": 1,
            "transaction.state.log.replication.factor": 1,
            "transaction.state.log.min.isr": 1,
            "transaction.state.log.num.partitions": 1,
            "transaction.abort.timed.out.transaction.cleanup.interval.ms": 1000,
            "group.initial.rebalance.delay.ms": 0,
            "group.min.session.timeout.ms": 1000,
            "log.cleaner.dedupe.buffer.size": 16 << 20,
            "log.index.size.max.bytes": 1 << 20,
            "num.network.threads": 2,
            "num.io.threads": 4,
        } | self.properties
        (self.directory / "server.properties").write_text(
            "".join(f"{key}={value}\n" for key, value in properties.items())
        )
        java = [
            *("java", "-Xmx768m", "-XX:+UseSerialGC", "-XX:TieredStopAtLevel=1", "-XX:-UsePerfData"),
            f"-Djava.io.tmpdir={self.directory}",
            "-Dorg.slf4j.simpleLogger.defaultLogLevel=warn",
            "-Dorg.slf4j.simpleLogger.log.kafka.server.KafkaRaftServer=info",
            *("-cp", f"{fetch_kafka_jars()}/*"),
        ]
        self.run_command(*java, "kafka.tools.StorageTool", "format", "-t", self.cluster_id, "-c", "server.properties")
        return [*java, "kafka.Kafka", "server.properties"]


@contextmanager
def run_kafka_cluster(
    node_count: int, properties: dict[str, object] | None = None, listeners: tuple[str, ...] = ()
) -> Iterator[list[KafkaServer]]:
    """Run `node_count` nodes as one cluster. A node's id is its index plus 1. The other arguments are KafkaServer's."""
    nodes = [KafkaServer(listeners=listeners) for _ in range(node_count)]
    voters = [f"{node_id}@127.0.0.1:{node.ports['CONTROLLER']}" for node_id, node in enumerate(nodes, 1)]
    for node_id, node in enumerate(nodes, 1):
        node.cluster_id = nodes[0].cluster_id
        node.properties = {
            "node.id": node_id,
            "controller.quorum.voters": ",".join(voters),
            "offsets.topic.replication.factor": node_count,
            "offsets.topic.num.partitions": node_count,
            "transaction.state.log.replication.factor": node_count,
            "transaction.state.log.min.isr": node_count // 2 + 1,
            "transaction.state.log.num.partitions": node_count,
            **(properties or {}),
        }
    with ExitStack() as stack:
        with ThreadPoolExecutor(node_count) as executor:  # no node is ready until a quorum runs
            list(executor.map(stack.enter_context, nodes))
        yield nodes


def format_listeners(ports: dict[str, int]) -> str:
    return ",".join(f"{name}://127.0.0.1:{port}" for name, port in ports.items())


class PostgresServer(ServerProcess):
    ready_message = "ready to accept connections"
    stop_signal = signal.SIGQUIT  # immediate shutdown, which also stops the backends

    def __init__(self) -> None:
        super().__init__()
        self.password = secrets.token_hex(12)
        self.url = f"postgresql+psycopg://plantwatch:{self.password}@127.0.0.1:{self.port}/postgres"

    def prepare_directory(self) -> list[str]:
        if os.geteuid() == 0:  # PostgreSQL refuses to run as root
            nobody = pwd.getpwnam("nobody")
            os.chown(self.directory, nobody.pw_uid, nobody.pw_gid)
            self.user_options = {"user": nobody.pw_uid, "group": nobody.pw_gid, "extra_groups": []}
        password_path = self.directory / "password"
        password_path.write_text(self.password)
        password_path.chmod(0o644)  # regardless of the umask; the directory is private
        if not (initdb := find_initdb()):
            raise ServiceError("PostgreSQL is not installed")
        flags = "-D data -U plantwatch -A scram-sha-256 --pwfile password -E UTF8 --no-locale --no-sync"
        self.run_command(str(initdb), *flags.split())
        flags = f"-D data -h 127.0.0.1 -p {self.port} -F -N 200 -c unix_socket_directories="
        return [str(initdb.with_name("postgres")), *flags.split()]


def find_missing_programs() -> list[str]:
    """Return the names of the programs that the servers require and that are not installed."""
    paths = {"Java 25": shutil.which("java"), "Maven": shutil.which("mvn"), "PostgreSQL": find_initdb()}
    return [name for name, path in paths.items() if not path]


def find_initdb() -> Path | None:
    if on_path := shutil.which("initdb"):
        return Path(on_path).resolve()
    return max(Path("/usr/lib/postgresql").glob("*/bin/initdb"), default=None)  # Debian keeps it off the PATH


def fetch_kafka_jars() -> Path:
    """Return the directory of the broker's jars, downloading them with Maven on first use."""
    cache_directory = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
    jars = cache_directory / "plantwatch" / f"kafka-{KAFKA_VERSION}"
    if not jars.exists():
        print(f"Fetching Apache Kafka {KAFKA_VERSION} into {jars}", file=sys.stderr)
        jars.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=jars.parent) as directory:
            Path(directory, "pom.xml").write_text(POM)
            command = ["mvn", "-B", "-q", "dependency:copy-dependencies"]
            if subprocess.run(command, cwd=directory, stdin=subprocess.DEVNULL, stdout=sys.stderr).returncode:
                raise ServiceError("Maven could not fetch Kafka")
            try:
                Path(directory, "target", "dependency").rename(jars)
            except OSError:
                if not jars.exists():  # otherwise a concurrent run created it
                    raise
    return jars


def find_free_port() -> int:
    """Return an unused TCP port below the ephemeral range, so that no outgoing connection takes it during a restart.

    The UDP port of that number stays bound, so that no other caller gets it before its server has started.
    """
    for port in random.SystemRandom().sample(range(15000, 32000), 100):
        with socket.socket() as probe, socket.socket(type=socket.SOCK_DGRAM) as reservation:
            try:
                reservation.bind(("127.0.0.1", port))
                probe.bind(("127.0.0.1", port))
            except OSError:
                continue
            reservation.detach()
        return port
    raise ServiceError("no free port on 127.0.0.1")
