"""A real Apache Kafka broker for the whole test run; tests keep apart by topic prefix.

Apache's own jars run on the local Java, fetched once by Maven into `.tools/kafka`. Where Docker
answers, testcontainers runs the broker instead. `TILTYARD_TEST_KAFKA=maven` or `docker` chooses.
"""

import base64
import fcntl
import os
import shutil
import socket
import subprocess
import time
import uuid
from collections.abc import Callable
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path

import pytest

from tests.support.environments import TOOLS
from tests.support.needs import missing

POM = Path(__file__).with_name("kafka-pom.xml")
JARS = TOOLS / "kafka"
IMAGE = "confluentinc/cp-kafka:7.6.0"
START_SECONDS = 180

# Short-lived JVMs on few cores: the quick compiler alone and the simplest collector.
JAVA = ["java", "-XX:TieredStopAtLevel=1", "-XX:+UseSerialGC", "-Djava.net.preferIPv4Stack=true"]

TUNING = {
    "offsets.topic.num.partitions": 2,
    "offsets.topic.replication.factor": 1,
    "transaction.state.log.num.partitions": 1,
    "transaction.state.log.replication.factor": 1,
    "transaction.state.log.min.isr": 1,
    "group.initial.rebalance.delay.ms": 0,
    "group.min.session.timeout.ms": 500,
    # As on most managed clusters: code that forgets to create a topic must fail here too.
    "auto.create.topics.enable": "false",
    "log.cleaner.dedupe.buffer.size": 8 << 20,
    "log.cleaner.backoff.ms": 1000,
    "log.index.size.max.bytes": 256 << 10,
}


@dataclass(frozen=True)
class Kafka:
    address: str
    producer: tuple[str, ...]
    """The command that starts Apache's console producer against this broker."""
    log: Callable[[], str]
    restart: Callable[[], None] | None = None
    """Kills the broker, and starts it again on the same data."""

    @property
    def url(self):
        return f"kafka://{self.address}"

    def console_produce(self, topic, lines, keyed=True, round_robin=False):
        """Write `lines` with Apache's console producer, and return once they are acknowledged.

        A keyed line is `key<TAB>value` and lands on its key's murmur2 partition. The console
        producer cannot name a partition, so to misplace records ask for `round_robin`: keys are
        then kept but not hashed, and successive lines go to successive partitions.
        """
        command = [*self.producer, "--topic", topic, "--sync"]
        if keyed:
            command += ["--property", "parse.key=true"]
        if round_robin:
            partitioner = "org.apache.kafka.clients.producer.RoundRobinPartitioner"
            command += ["--producer-property", f"partitioner.class={partitioner}"]
        text = "".join(f"{line}\n" for line in lines)
        done = subprocess.run(
            command, input=text, encoding="utf-8", capture_output=True, timeout=START_SECONDS
        )
        if done.returncode:
            raise RuntimeError(f"the console producer failed:\n{done.stdout}{done.stderr}")


@pytest.fixture(scope="session")
def kafka(tmp_path_factory):
    way = os.environ.get("TILTYARD_TEST_KAFKA") or ("docker" if docker_answers() else "maven")
    with in_docker() if way == "docker" else on_java(tmp_path_factory.mktemp("kafka")) as broker:
        yield broker


def docker_answers():
    try:
        return subprocess.run(["docker", "info"], capture_output=True, timeout=10).returncode == 0
    except (OSError, subprocess.TimeoutExpired):
        return False


@contextmanager
def in_docker():
    from testcontainers.community.kafka import KafkaContainer

    container = KafkaContainer(IMAGE).with_kraft()
    for name, value in TUNING.items():
        container.with_env(f"KAFKA_{name.upper().replace('.', '_')}", str(value))
    (port,) = free_ports(1)
    container.with_bind_ports(container.port, ("127.0.0.1", port))
    with container:
        inside = ("docker", "exec", "-i", container.get_wrapped_container().id)
        yield Kafka(
            f"127.0.0.1:{port}",
            (*inside, "kafka-console-producer", "--bootstrap-server", "localhost:9092"),
            lambda: container.get_logs()[0].decode(errors="replace"),
        )


@contextmanager
def on_java(folder, another_listener=None, more_properties=None, formatting=()):
    """One KRaft node, broker and controller at once, with its data and log in `folder`."""
    java = [*JAVA, "-cp", f"{install()}/*"]
    port, controller_port = free_ports(2)
    address, controller = f"127.0.0.1:{port}", f"127.0.0.1:{controller_port}"
    listeners = f"PLAINTEXT://{address},CONTROLLER://{controller}"
    listeners += f",{another_listener}" if another_listener else ""
    properties = TUNING | {
        "process.roles": "broker,controller",
        "node.id": 1,
        "controller.quorum.bootstrap.servers": controller,
        "controller.listener.names": "CONTROLLER",
        "listeners": listeners,
        "advertised.listeners": listeners,
        "log.dirs": folder / "data",
        # A starved machine must not make the only broker look dead to its own controller.
        "broker.session.timeout.ms": 120_000,
        **(more_properties or {}),
    }
    config, log = folder / "server.properties", folder / "server.log"
    config.write_text("".join(f"{name}={value}\n" for name, value in properties.items()))
    cluster_id = base64.urlsafe_b64encode(uuid.uuid4().bytes).decode().rstrip("=")
    storage = ["kafka.tools.StorageTool", "format", "--standalone", f"--cluster-id={cluster_id}"]
    done = subprocess.run([*java, *storage, *formatting, "-c", config], capture_output=True)
    if done.returncode:
        raise RuntimeError(f"Kafka's storage was not formatted:\n{done.stdout + done.stderr}")
    running = ExitStack()

    def restart():
        running.close()
        command = [*java, "-Xmx384m", "-Dlog4j2.level=INFO", "kafka.Kafka", config]
        with log.open("w") as output:
            server = subprocess.Popen(
                command, stdin=subprocess.DEVNULL, stdout=output, stderr=output
            )
        running.callback(server.wait)
        running.callback(server.kill)
        wait_until_started(server, log)

    with running:
        restart()
        producer = "org.apache.kafka.tools.ConsoleProducer"
        command = (*java, "-Dfile.encoding=UTF-8", producer, "--bootstrap-server", address)
        yield Kafka(address, command, lambda: log.read_text(errors="replace"), restart)


def install():
    """The folder of Kafka's jars, which is filled on first use and when the pom changes."""
    if not shutil.which("java"):
        missing("needs Java 17 or later, or Docker, to run Kafka")
    stamp = JARS / POM.name
    TOOLS.mkdir(exist_ok=True)
    with (TOOLS / "kafka.lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if stamp.exists() and stamp.read_text() == POM.read_text():
            return JARS
        if not shutil.which("mvn"):
            missing("needs Maven, or Docker, to install Kafka")
        shutil.rmtree(JARS, ignore_errors=True)
        copy = ["dependency:copy-dependencies", f"-DoutputDirectory={JARS}"]
        done = subprocess.run(["mvn", "-B", "-q", "-f", POM, *copy], capture_output=True, text=True)
        if done.returncode:
            missing(f"Maven could not fetch Kafka:\n{done.stdout[-2000:]}")
        shutil.copy(POM, stamp)
    return JARS


def free_ports(count):
    with ExitStack() as held:
        servers = [held.enter_context(socket.create_server(("127.0.0.1", 0))) for _ in range(count)]
        return [server.getsockname()[1] for server in servers]


def wait_until_started(server, log):
    deadline = time.monotonic() + START_SECONDS
    while "Kafka Server started" not in (text := log.read_text(errors="replace")):
        if server.poll() is not None or time.monotonic() > deadline:
            raise RuntimeError(f"Kafka did not start:\n{text[-3000:]}")
        time.sleep(0.1)
