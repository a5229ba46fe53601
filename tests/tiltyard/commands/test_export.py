"""`tiltyard export` gives a folder that plain vLLM serves, or changes nothing."""

import asyncio
import json
import shlex

import httpx
import numpy as np
import pytest
import yaml
from tokenizers import Tokenizer

from tests.support.adapters import load_base, load_with_peft, plain_adapter
from tests.support.damage import zeroed
from tests.support.engines import free_port, save_tiny_llama, serving
from tests.support.vllm import CPU_FLAGS, vllm_python, vllm_variables
from tests.tiltyard.commands.test_repair import run
from tiltyard_chassis.cluster.engines import SERVER_MODULE
from tiltyard_chassis.runtime.job import Job
from tiltyard_chassis.runtime.wiring import open_context, store_of
from tiltyard_chassis.settings import load_settings
from tiltyard_chassis.store.folder import FolderStore
from tiltyard_chassis.store.integrity import verify
from tiltyard_quantizer.stage import quantize_submission
from tiltyard_schemas import (
    CheckReported,
    Deployed,
    SafetyScored,
    StressChecked,
    SubmissionCreated,
    SubmissionSpec,
    TeardownRequested,
)

NAME = "<b>Wren</b> | `1`\n# the herald"
OWN_TEMPLATE = "{% for each in messages %}{{ word }}: {{ each.content }}\n{% endfor %}Reply:"


class Site:
    def __init__(self, home):
        self.settings = load_settings(local_roots=[home], quantize_device="cpu")
        self.store, self.base = store_of(self.settings), save_tiny_llama(home / "model")

    def add(self, name, *later, quantize=True, **spec):
        async def publish():
            async with open_context("quantizer", self.settings) as context:
                await context.publish(name, SubmissionCreated.of(SubmissionSpec(**spec)))
                await context.view.catch_up()
                job = Job(context, context.view.state.get(name), "quantize")
                events = [await quantize_submission(job)] if quantize else []
                await context.publish_all([context.event(name, e) for e in (*events, *later)])
                return events[0].artifact if events else None

        return asyncio.run(publish())


@pytest.fixture
def site(request, tmp_path, monkeypatch):
    monkeypatch.setenv("TILTYARD_HOME", str(tmp_path))
    monkeypatch.setattr("tiltyard.commands.bus_access.configure_logs", lambda *_: None)
    if getattr(request, "param", None) == "s3":
        s3 = request.getfixturevalue("s3")
        monkeypatch.setenv("TILTYARD_STORE", s3.new_folder())
        monkeypatch.setenv("TILTYARD_S3_ENDPOINT_URL", s3.endpoint)
    return Site(tmp_path)


@pytest.mark.parametrize("site", ["folder", "s3"], indirect=True)
def test_an_export_is_a_verified_copy_with_its_spec_and_its_figures(site, tmp_path):
    score = SafetyScored(score=0.9, standard_error=0.03, samples=100, judge="guard")
    checked = CheckReported(check="mmlu", figures={"accuracy": 0.71})
    life = (Deployed(hardware="2 x L40S"), StressChecked(rounds=()), score, checked)
    spec = {"model_repo": str(site.base), "model_name": NAME}
    artifact = site.add("m", *life, **spec)
    out = tmp_path / "new" / "it's here"
    code, text = run("export", "m", str(out), "--json")
    assert (code, json.loads(text)["script"]) == (0, str(out / "serve.sh"))
    verify(FolderStore(out.parent), "m", out.name)
    assert not list(out.glob(".*"))
    written = (out / "tiltyard-spec.json").read_text()
    assert SubmissionSpec.model_validate_json(written) == SubmissionSpec(**spec)
    card = (out / "README.md").read_text()
    assert yaml.safe_load(card.split("---")[1])["pipeline_tag"] == "text-generation"
    assert r"# \<b\>Wren\</b\> \| \`1\` \# the herald" in card
    for words in (
        "0.900",
        "accuracy 0.71",
        "2 x L40S",
        "w8a8",
        "vllm serve ./",
        "best of 8",
        "`formatter`",
    ):
        assert words in card
    assert "is not empty" in run("export", "m", str(out))[1]

    key, again = f"{artifact.folder}/model.safetensors", tmp_path / "again"
    site.store.write(key, zeroed(site.store.read(key)))
    assert "model.safetensors does not match its checksum" in run("export", "m", str(again))[1]
    assert not again.exists()


def test_what_cannot_be_exported_is_refused_and_an_interrupted_export_starts_over(site, tmp_path):
    repo = {"model_repo": str(site.base)}
    artifact = site.add("m", **repo)
    site.add("early", quantize=False, **repo)
    site.add("gone", TeardownRequested(), **repo)
    site.add("gpt", quantize=False, endpoint="gpt")
    site.add("mix", quantize=False, submission_type="blend", members=["m", "gpt"])
    out = tmp_path / "out"
    refusals = {"nobody": "no submission", "early": "no artifact", "gone": "resubmit"}
    for name, words in (refusals | {"gpt": "outside endpoint", "mix": "members: m, gpt"}).items():
        assert words in run("export", name, str(out))[1]
    assert "Cannot write" in run("export", "m", str(site.base / "config.json"))[1]
    assert "not a folder of this machine" in run("export", "m", "s3://bucket/m")[1]
    assert not out.exists()

    (out / ".tiltyard-unfinished").mkdir(parents=True)
    (out / ".tiltyard-unfinished" / "half").touch()
    assert run("export", "m", str(out))[0] == 0
    assert not list(out.rglob("half"))
    (site.store.local_path(artifact.folder) / "model.safetensors").unlink()
    assert "model.safetensors is missing" in run("export", "m", str(tmp_path / "again"))[1]


@pytest.mark.parametrize("kind", ["adapter", pytest.param("whole", marks=pytest.mark.soak)])
def test_plain_vllm_serves_an_export(site, tmp_path, kind):
    import torch

    params = {"temperature": 0, "max_input_tokens": 64, "max_output_tokens": 6}
    spec = {"assistant": True, "generation_params": params, "model_repo": str(site.base)}
    if kind == "adapter":
        adapter = plain_adapter(site.base, tmp_path / "adapter", r=12, strength=0.1)
        (adapter / "chat_template.jinja").write_text(OWN_TEMPLATE)
        spec |= {"model_repo": str(adapter), "profile": "none"}
        spec |= {"chat_template_kwargs": {"word": "It's $HOME"}}
    site.add("m", **spec)
    assert run("export", "m", str(tmp_path / "out"))[0] == 0
    moved = (tmp_path / "out").rename(tmp_path / "moved here")
    reference = load_with_peft(site.base, adapter) if kind == "adapter" else load_base(site.base)
    site.base.rename(tmp_path / "away")

    # The `vllm` command of the CPU build crashes, so this one starts the same server as a module.
    shim = tmp_path / "bin" / "vllm"
    shim.parent.mkdir()
    module = f"{shlex.quote(str(vllm_python()))} -m {SERVER_MODULE}"
    shim.write_text(f'#!/bin/sh\n[ "$1" = serve ] && shift && exec {module} --model "$@"\n')
    shim.chmod(0o755)
    variables, port = vllm_variables(), free_port()
    variables["PATH"] = f"{shim.parent}:{variables['PATH']}"
    command = [moved / "serve.sh", "--port", port, "--dtype", "bfloat16", *CPU_FLAGS]
    with serving(command, port, "m", variables) as server:
        body = {"model": "m", "messages": [{"role": "user", "content": "Who rides first?"}]}
        body |= {"logprobs": True, "return_token_ids": True}
        url = f"{server.url}/v1/chat/completions"
        answer = httpx.post(url, json=body, trust_env=False, timeout=120).json()

    (choice,), prompt = answer["choices"], answer["prompt_token_ids"]
    tokens = choice["token_ids"]
    assert len(tokens) == 6, "the spec's token limit is the server's default"
    with torch.no_grad():
        logits = reference(torch.tensor([prompt + tokens])).logits[0, len(prompt) - 1 : -1]
    expected = logits.log_softmax(-1)
    served = [each["logprob"] for each in choice["logprobs"]["content"]]
    np.testing.assert_allclose(served, expected[range(6), tokens], atol=0.1)
    np.testing.assert_allclose(served, expected.max(-1).values, atol=0.15)
    if kind == "adapter":
        text = Tokenizer.from_file(str(moved / "tokenizer.json")).decode(prompt)
        assert text == "It's $HOME: Who rides first?\nReply:"
        with reference.disable_adapter(), torch.no_grad():
            alone = reference(torch.tensor([prompt + tokens])).logits[0, len(prompt) - 1 : -1]
        assert np.abs(served - alone.log_softmax(-1)[range(6), tokens].numpy()).max() > 0.5
