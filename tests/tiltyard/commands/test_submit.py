import json
from types import SimpleNamespace

import pytest

from tests.compatibility.snapshot import RELEASES
from tests.compatibility.test_releases import stored_records
from tiltyard import Client
from tiltyard.commands.submissions.submit import submit
from tiltyard_chassis.errors import PermanentError


@pytest.fixture
def sent(monkeypatch):
    specs = []

    def accept(_, spec, submission_id):
        specs.append(spec)
        return SimpleNamespace(submission_id="m", status="pending")

    monkeypatch.setenv("TILTYARD_URL", "http://127.0.0.1:1")
    monkeypatch.setattr(Client, "submit", accept)
    return specs


def test_submit_points_to_assistant_only_where_a_template_may_go_unused(
    sent, capsys, tiny_llama, tmp_path
):
    for source, advised in ((tiny_llama, True), ("owner/name", True), (tmp_path, False)):
        submit(str(source))
        assert ("--assistant" in capsys.readouterr().err) == advised
    submit(str(tiny_llama), assistant=True)
    assert not capsys.readouterr().err
    assert (sent[-1].use_chat_template, sent[-1].generation_params.stopping_words) == (True, ())


def test_a_batch_is_waited_for_whole_though_some_of_it_fails(capsys, monkeypatch):
    records = stored_records(RELEASES / "0.1.0")

    def answer(_, method, path, body=None, **query):
        if path.endswith("/logs"):
            return []
        if method == "POST":
            return [records["failed"], records["kept"]]
        record = records[path.rpartition("-")[2]]
        return record | {"spec": record["spec"] | {"labels": {"batch": "b"}}}

    monkeypatch.setattr(Client, "_call", answer)
    for as_json in (True, False):
        with pytest.raises(PermanentError, match="1 of 2 variations did not pass"):
            submit("a/b", "b", vary=["revision=failed,kept"], waits=True, as_json=as_json)
        printed = capsys.readouterr().out
        if as_json:
            assert [each["status"] for each in json.loads(printed)] == ["failed", "protected"]
    assert "profanity only" in printed
    assert "--label batch=b" in printed
