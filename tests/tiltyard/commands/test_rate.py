import json
import subprocess
import sys

import pytest

from tiltyard.commands.standalone.rate import rate_file
from tiltyard_chassis.errors import BadInputError
from tiltyard_chassis.files import tables


@pytest.fixture(params=["plain", "arrow"])
def rate(request, tmp_path, monkeypatch):
    monkeypatch.setattr(tables, "ARROW_FROM_BYTES", 0 if request.param == "arrow" else 2**40)

    def run(text, name="votes.csv", **options):
        (tmp_path / name).write_bytes(text.encode())
        return rate_file(tmp_path / name, **options)

    return run


def as_records(text):
    header, *rows = (line.split(",") for line in text.splitlines())
    return [dict(zip(header, row, strict=True)) for row in rows]


THREE_TO_ONE = [
    "model_a,model_b,winner\nNA,007,model_a\n007,NA,model_b\nNA,007,tie\nNA,007,tie (bothbad)",
    "left,right,winner\nNA,007,left\n007,NA,RIGHT\nNA,007,tie\n007, NA ,Tie",
    "model_a,model_b,winner\nNA,007,NA\n007,NA,NA\nNA,007,007\nNA,007,A",
    "winner,loser\nNA,007\nNA,007\nNA,007\n007,NA\nself,self",
]


@pytest.mark.parametrize("text", THREE_TO_ONE)
@pytest.mark.parametrize("form", ["csv", "json", "jsonl"])
def test_every_layout_and_format_gives_the_same_ratings(rate, text, form):
    if form == "json":
        text = json.dumps(as_records(text))
    elif form == "jsonl":
        text = "\n".join(map(json.dumps, as_records(text)))
    rows = rate(text, f"votes.{form}")
    assert [(r["model"], r["celo_rating"], r["num_battles"], r["num_wins"]) for r in rows] == [
        ("NA", 1095.424, 4, 3),
        ("007", 904.576, 4, 1),
    ]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("model_a,model_b,winner\nx,y,tie\nx,y,modle_a", "row 3: the winner 'modle_a' is unknown"),
        ("model_a,model_b,winner\nx,y,left", "row 2: the winner 'left' is unknown"),
        ("model_a,model_b,winner\nx,z,tie\nx,y,z", "row 3: the winner 'z' is unknown"),
        ("model_a,model_b,winner\nx,y,tie\nx,y,", "row 3: winner is empty"),
        ("winner,loser\nx,y\n,y", "row 3: winner is empty"),
        ("model_a,model_b,winner\nb,a,a", "row 2: the winner 'a' may be a label or a model's"),
        ("winner,loser\nx,x", "every vote sets a model against itself"),
    ],
)
def test_a_vote_that_cannot_be_read_is_an_error_that_names_its_row(rate, text, message):
    with pytest.raises(BadInputError, match=message):
        rate(text)


def test_a_json_name_may_be_a_number_but_not_a_list(rate):
    assert [row["model"] for row in rate('[{"winner": 7, "loser": 8}]', "v.json")] == ["7", "8"]
    with pytest.raises(BadInputError, match="record 1: loser is not text"):
        rate('[{"winner": "x", "loser": ["y"]}]', "v.json")


def test_an_anchor_sets_the_scale(rate):
    assert rate(THREE_TO_ONE[0], anchor="007=1200")[1]["celo_rating"] == 1200
    for anchor in ("007", "007=nan", "nobody=1"):
        with pytest.raises(BadInputError):
            rate(THREE_TO_ONE[0], anchor=anchor)


def test_the_command_prints_json_or_a_table_and_exits_2_on_bad_input(tmp_path):
    def run(*arguments):
        command = [sys.executable, "-m", "tiltyard", "rate", *arguments]
        return subprocess.run(command, capture_output=True, text=True)

    votes = tmp_path / "votes.csv"
    votes.write_text("winner,loser\n[bold]x\x1b[2J,y\n")
    assert [row["flag"] for row in json.loads(run(votes, "--json").stdout)] == [
        "unbeaten",
        "winless",
    ]
    assert "[bold]x\N{REPLACEMENT CHARACTER}[2J" in run(votes).stdout
    refused = run(tmp_path / "missing.csv", "--json")
    assert (refused.returncode, refused.stdout) == (2, "")
    assert "Traceback" not in refused.stderr


def test_two_spellings_of_a_name_are_one_model_or_a_message(tmp_path):
    path = tmp_path / "votes.csv"
    path.write_text("winner,loser\ncaf\u00e9,gpt\ngpt,cafe\u0301\n", "utf-8")
    assert [row["num_battles"] for row in rate_file(path)] == [2, 2]
    path.write_text("winner,loser\nllama,gpt\nGPT,llama\n")
    with pytest.raises(BadInputError, match="both 'GPT' and 'gpt'"):
        rate_file(path)


def test_a_name_with_stray_punctuation_is_pointed_out(rate, capsys):
    rows = rate("winner,loser\noak,elm\nelm,oak.\noak.,oak\n")
    assert len(rows) == 3
    assert "'oak' and 'oak.' are rated as two models" in capsys.readouterr().err


VOTES = "winner,loser\n" + "a,b\n" * 6 + "b,a\n" * 4 + "b,c\n" * 6 + "c,b\n" * 4


def test_a_judge_adds_its_columns_and_its_models_and_changes_no_other_figure(rate, tmp_path):
    verdicts = tmp_path / "verdicts.csv"
    verdicts.write_text("model_a,model_b,wins_a,wins_b\na,b,70,30\nnew,a,80,20\n")
    plain, judged = rate(VOTES, anchor="a=1500"), rate(VOTES, anchor="a=1500", judged=[verdicts])
    assert all(old.items() <= new.items() for old, new in zip(plain, judged, strict=False))
    a, b, c, new = judged
    assert (new["model"], new["celo_rating"], c["judged_rating"]) == ("new", None, None)
    assert a["judged_rating"] - b["judged_rating"] == pytest.approx(147.2, abs=0.1)
    assert a["judge_agreement"] == 0.6
    assert new["combined_rating"] > a["combined_rating"] > b["combined_rating"] > 1400


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("winner,loser\nx,y", "no model in common"),
        ("winner,loser\nA,b", "name both 'A' and 'a'"),
        ("winner,loser\na,", "verdicts.csv.* loser is empty"),
        (None, "given twice"),
    ],
)
def test_verdicts_that_do_not_fit_the_votes_are_refused(rate, tmp_path, text, message):
    verdicts = tmp_path / ("verdicts.csv" if text else "votes.csv")
    verdicts.write_text(text or "")
    with pytest.raises(BadInputError, match=message):
        rate(VOTES, judged=[verdicts])
