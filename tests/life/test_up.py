"""`tiltyard up`, as a user runs it."""

import signal
import subprocess
import sys
from contextlib import contextmanager

import psutil

from tests.support.installation import eventually, installation
from tiltyard.services import PORTS


@contextmanager
def up(site):
    command = [sys.executable, "-m", "tiltyard", "up", "--port", str(site.ports["gateway"])]
    with (site.home / "up.log").open("ab") as log:
        process = subprocess.Popen(
            command, env=site.variables(), stdout=subprocess.PIPE, stderr=log, text=True
        )
    try:
        assert site.url in process.stdout.readline()
        yield process
    finally:
        process.terminate()
        process.communicate(timeout=60)


def services_of(process):
    return {child.cmdline()[4]: child for child in psutil.Process(process.pid).children()}


def test_up_stopped_and_started_again_keeps_its_submissions(tmp_path):
    with installation(tmp_path, start=False) as site:
        with up(site) as process:
            site.deploy("kept")
            assert "already running" in site.command("up", code=2)
            other = {"home": tmp_path / "other"}
            assert "is in use" in site.command(
                "up", "--port", site.ports["gateway"], code=2, **other
            )
            services = services_of(process)
            assert set(services) == set(PORTS)
            services["gateway"].kill()
            eventually(lambda: site.client.status("kept"))
            services = services_of(process).values()
            process.send_signal(signal.SIGINT)
            assert process.wait(60) == 0
        assert not [each for each in services if each.is_running()]
        assert not site.engines()
        assert "tiltyard up" in site.command("status", "kept", code=1)

        with up(site) as process:
            assert [each["status"] for each in site.command("list", "--json")] == ["deployed"]
            assert site.command("chat", "kept", "Hello", "--json")["model_name"] == "kept"
            services = list(services_of(process).values())
            process.kill()
            eventually(lambda: not any(_lives(each) for each in services))


def _lives(process):
    try:
        return process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False
