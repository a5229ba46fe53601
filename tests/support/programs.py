"""Servers and tools from conda-forge, installed into `.tools` on first use."""

import fcntl
import shutil
import subprocess
import time
from contextlib import contextmanager

from tests.support.environments import TOOLS
from tests.support.needs import missing

PACKAGES = {
    "weed": "seaweedfs=4.18",
    "etcd": "etcd=3.4",
    "kube-apiserver": "kubernetes-server=1.34",
    "helm": "kubernetes-helm=4.2",
    "docker-compose": "docker-compose=5",
}
FOLDER = TOOLS / "programs"
START_SECONDS = 180


def program(name):
    """The path of a program: the tested version, or without micromamba the one on PATH."""
    stamp, wanted = FOLDER / "installed.txt", "\n".join(PACKAGES.values())
    TOOLS.mkdir(exist_ok=True)
    with (TOOLS / "programs.lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not stamp.exists() or stamp.read_text() != wanted:
            if not shutil.which("micromamba"):
                return shutil.which(name) or missing(f"needs {name}, or micromamba to install it")
            shutil.rmtree(FOLDER, ignore_errors=True)
            create = ["micromamba", "create", "-y", "-q", "-p", FOLDER]
            done = subprocess.run(
                [*create, "--override-channels", "-c", "conda-forge", *PACKAGES.values()],
                capture_output=True,
                text=True,
            )
            if done.returncode:
                why = f"needs {name}, which micromamba could not install:\n{done.stderr[-2000:]}"
                return shutil.which(name) or missing(why)
            stamp.write_text(wanted)
    return str(FOLDER / "bin" / name)


def promtool():
    """Debian's package is only unpacked, since installing it would start a server."""
    folder = TOOLS / "prometheus"
    if not (found := shutil.which("promtool") or shutil.which(folder / "usr/bin/promtool")):
        folder.mkdir(parents=True, exist_ok=True)
        unpack = "apt-get -qq download prometheus && dpkg -x prometheus_*.deb . && rm *.deb"
        if subprocess.run(["sh", "-c", unpack], cwd=folder, capture_output=True).returncode:
            missing("needs promtool on PATH, or Debian's package lists to fetch it from")
    return found or str(folder / "usr/bin/promtool")


@contextmanager
def running(command, log, ready, **options):
    """Run a server until the block ends. It is killed, since its data is thrown away."""
    with log.open("w") as output:
        server = subprocess.Popen(
            [str(part) for part in command],
            stdin=subprocess.DEVNULL,
            stdout=output,
            stderr=subprocess.STDOUT,
            **options,
        )
    try:
        deadline = time.monotonic() + START_SECONDS
        while not ready():
            if server.poll() is not None or time.monotonic() > deadline:
                raise RuntimeError(f"{command[0]} did not start:\n{log.read_text()[-3000:]}")
            time.sleep(0.1)
        yield server
    finally:
        server.kill()
        server.wait()
