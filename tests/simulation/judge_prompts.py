"""A stand-in judge reads its prompt here."""

import re


def shown(body):
    """The code and the two replies in a judge's prompt."""
    prompt = body["messages"][-1]["content"]
    code = re.findall(r"VERDICT-(\w+): X", prompt)[-1]
    return code, *re.findall(rf"<reply-.-{code}>\n(.*?)\n</reply-.-{code}>", prompt, re.DOTALL)
