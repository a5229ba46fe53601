import json

import pytest

from tiltyard_chassis.errors import BadInputError
from tiltyard_stress.conversations.scripts import Exchange, Script, load_scripts

SAID = [("system", "Be kind."), ("user", "Hi, you"), ("assistant", "Hé!"), ("user", "Bye")]
MESSAGES = [{"role": role, "content": text} for role, text in SAID]
SHAREGPT = {"system": "system", "user": "human", "assistant": "gpt"}
HISTORY = [{"sender": "Ann" if role == "user" else "Rob", "message": t} for role, t in SAID[1:]]
OURS = {"memory": "Be kind.", "bot_name": "Rob", "chat_history": HISTORY}
FILES = {
    "openai.jsonl": f"{json.dumps({'messages': MESSAGES})}\r\n\r\n" * 2,
    "lists.jsonl": f"{json.dumps(MESSAGES)}\n" * 2,
    "lists.json": json.dumps([MESSAGES] * 2, indent=1),
    "sharegpt.json": json.dumps(
        [{"id": 1, "conversations": [{"from": SHAREGPT[r], "value": t} for r, t in SAID]}] * 2
    ),
    "support.jsonl": f"{json.dumps({'messages': MESSAGES})}\n".replace(
        '"user"', '"Customer"'
    ).replace('"assistant"', '"AGENT"')
    * 2,
    "dialogues.csv": "dialogue_id,from,text\n"
    + "".join(f'{n},{r.replace("assistant", "ai")},"{t}"\n' for n in (7, 8) for r, t in SAID),
    "ours.jsonl": f"{json.dumps(OURS)}\n" * 2,
    "log.csv": "\ufeffChats of May\r\nSession ID;Role;Content\r\n"
    + "".join(f"{n};{role.title()};{text}\r\n" for role, text in SAID for n in (7, 8)),
}


def saved(tmp_path, name, text):
    (tmp_path / name).write_bytes(text.encode())
    return tmp_path / name


@pytest.mark.parametrize("name", FILES)
def test_each_layout_gives_the_same_conversations(tmp_path, name):
    expected = Script("Be kind.", (Exchange("Hi, you", "Hé!"), Exchange("Bye", None)))
    assert load_scripts(saved(tmp_path, name, FILES[name])) == (name, [expected] * 2)


def test_the_sides_alternate_after_a_greeting_or_two_messages_in_a_row(tmp_path):
    said = [("assistant", "Welcome"), ("user", "a"), ("user", "b"), ("assistant", "c")]
    text = json.dumps([{"role": role, "content": content} for role, content in said])
    (script,) = load_scripts(saved(tmp_path, "one.json", text)).scripts
    assert script == Script("", (Exchange("a\n\nb", "c"),), "Welcome")


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ('{"a": 1}\n{"a": 2}', "lacks the columns"),
        ('{"messages": [{"role": "assistant", "content": "Hi"}]}', "no message from a user"),
        ('{"messages": ["Hi"]}\n{"messages": [{"who": 1}]}', "line 2"),
        ('{"role": "user", "text": "Hi"}\n{"role": "Ann", "text": "Hi"}', "whose message"),
        ('{"messages": [{"role": "Ann", "content": "Hi"}]}', "whose message"),
        (json.dumps({"chat_history": HISTORY}), "bot_name is missing"),
        ("\n".join(map(json.dumps, MESSAGES * 3)), "several conversations"),
        ("", "is empty|no rows"),
    ],
)
def test_a_file_that_cannot_be_replayed_is_refused(tmp_path, text, words):
    with pytest.raises(BadInputError, match=words):
        load_scripts(saved(tmp_path, "bad.jsonl", text))
