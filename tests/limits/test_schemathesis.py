"""Requests generated from the gateway's own OpenAPI document."""

import subprocess
import sys
from pathlib import Path

import pytest

from tests.support.installation import installation


@pytest.mark.parametrize("examples", ["6", pytest.param("50", marks=pytest.mark.soak)])
def test_no_generated_request_breaks_the_gateway_or_its_contract(tmp_path, examples):
    # The budget bounds the engines that generated requests can start.
    settings = {"requests_per_second": "none", "hardware": {"cpu": {"serving_gpus": 3}}}
    with installation(tmp_path / "home", **settings) as site:
        site.deploy("a", "b")
        for name in "ab":
            site.client.protect(name, "kept")
        site.client.promote("a", "a-alias")
        site.client.create_experiment("a", ["a", "b"])
        # Generated repos must not be asked of the Hub.
        site.stop("quantizer")
        config = '[[operations]]\ninclude-path-regex = "{name}"\nparameters = {name = "a"}\n'
        # A followed log has no end.
        config += '[[operations]]\ninclude-path-regex = "logs$"\nparameters = {follow = false}\n'
        (tmp_path / "schemathesis.toml").write_text(config)
        checks = "not_a_server_error,response_schema_conformance,status_code_conformance"
        done = subprocess.run(
            [
                *(
                    Path(sys.executable).with_name("schemathesis"),
                    "run",
                    f"{site.url}/openapi.json",
                ),
                *("--checks", checks, "--phases", "fuzzing", "--max-examples", examples),
                *("--seed", "1"),
                *("--generation-database", "none", "--suppress-health-check", "all"),
            ],
            cwd=tmp_path,
            capture_output=True,
            text=True,
        )
        assert done.returncode == 0, done.stdout[-8000:]
        assert "Traceback" not in site.log("gateway")
        site.all_running()
