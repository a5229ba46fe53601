"""The real code of earlier releases, taken from this repository's history."""

import os
import subprocess

import pytest

from tests.support.environments import ROOT
from tests.support.needs import missing

COMMITS = {"0.1.0": "929f45e"}


@pytest.fixture(scope="session", params=COMMITS)
def earlier_release(request, tmp_path_factory):
    """The variables under which this environment's Python runs that release."""
    return unpack_release(request.param, tmp_path_factory.mktemp("release"))


def unpack_release(version, folder):
    archive = subprocess.run(["git", "archive", COMMITS[version]], cwd=ROOT, capture_output=True)
    if archive.returncode:
        missing(
            f"needs the commit of {version}, which a shallow clone lacks: git fetch --unshallow"
        )
    subprocess.run(["tar", "-x", "-C", folder], input=archive.stdout, check=True)
    (metadata := folder / f"tiltyard-{version}.dist-info").mkdir()
    (metadata / "METADATA").write_text(f"Name: tiltyard\nVersion: {version}\n")
    roots = [folder, *(folder / each for each in ("schemas", "chassis", "engine"))]
    path = os.pathsep.join(map(str, [*roots, *folder.glob("services/*")]))
    return {"PYTHONPATH": path, "PYTHONSAFEPATH": "1"}
