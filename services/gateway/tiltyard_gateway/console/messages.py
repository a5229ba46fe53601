"""Messages are written for the command line. This module rewords them for a browser.

It does so when a page is rendered, because many of them are stored in events.
"""

import re

from tiltyard_schemas.events.evaluation_requests import EVALUATION_ID
from tiltyard_schemas.spec import ID_PATTERN, ID_RULE

_RULES = {
    ID_PATTERN: ID_RULE,
    EVALUATION_ID: ID_RULE.replace("128", "100"),
    r"^[A-Za-z0-9][A-Za-z0-9._-]{0,63}$": ID_RULE.replace("128", "64"),
    r"^[0-9a-f]{16}$": "16 hexadecimal digits",
    r"^https?://[!-~]+$": "an address that starts with http:// or https://",
}
_MISMATCH = re.compile(r"String should match pattern '(\^.*?\$)'")

_ID = r"([\w.-]*[\w-])"
_REWORDINGS = [
    (re.compile(pattern), words)
    for pattern, words in {
        rf"run:? `?tiltyard rerun {_ID} --stage (\w+)`?": r"press Rerun \2 on the page of \1",
        rf"Run `tiltyard rerun {_ID} --stage (\w+)`": r"Press Rerun \2 on the page of \1",
        rf"Run `tiltyard retry {_ID}`": r"Press Retry on the page of \1",
        rf"Run `tiltyard repair {_ID}`": r"Ask an operator to repair the artifact of \1",
        r"Use `tiltyard retry`": "Press Retry on the submission's page",
        r"Use `resubmit`": "Press Resubmit",
        rf"Wait for it with `tiltyard wait {_ID}`": r"Wait until \1 is deployed",
        rf"with `tiltyard status {_ID}`": r"on the page of \1",
        rf"`tiltyard status {_ID}`": r"the page of \1",
        r"`tiltyard list`": "the list of submissions",
        r"`tiltyard aliases`": "the aliases on the operations page",
        r"`tiltyard experiment list`": "the list of experiments",
        r"`tiltyard evaluation list`": "the list of evaluations",
        r"with `tiltyard evaluation transcript`": "on the evaluation's page",
        r"`tiltyard evaluation transcript`": "the evaluation's replies",
        r"`tiltyard dead-letters` lists": "The operations page lists",
        r"Send a corrected record with: tiltyard .* --file FILE": "Correct it, and send it again.",
        r"run `tiltyard resume`": "press Resume on the operations page",
        r"run `tiltyard resume --disregard` with": "have an operator disregard the event with",
        r"Start one with `tiltyard promote [^`]*`": "An operator starts one by promoting a "
        "submission to a share of the users",
        r"End its holds with `release`.* --force\.": "End its holds first: release it, move or "
        "remove its alias, end its experiment, or tear down the submission that holds it. "
        "An operator may tear it down all the same.",
        r"all the same, add --force": "all the same, tick the box that overrules a rollback",
        r"Only `promote --force`": "Only a promotion that overrules the rollback",
        r"set `assistant: true` in the spec, or submit with --assistant": "submit it with "
        "“Serve it as an assistant” ticked",
        r" \(--base-model for `tiltyard quantize`\)": "",
        r"use --zero-if-missing": "count a user with no value as 0",
        r"In a clone of Tiltyard, run: pip install \S*\[([\w,]*)\]\S*": r"Ask an operator to "
        r"install Tiltyard with its \1 extra.",
        r"Run:? git lfs pull\.?": "Fetch the real file with Git LFS, and try again.",
        r"Unset HF_HUB_OFFLINE, or run: hf download \S+": "Ask an operator to download it into "
        "that cache, or to let the quantizer reach the Hub.",
        r"Check nvidia-smi and CUDA_VISIBLE_DEVICES": "Ask an operator to check the quantizer's "
        "GPUs and their driver",
        r"with `assistant: true`": "with “Serve it as an assistant” ticked",
        r"with `merge_adapter: true`": "with “Merge the adapter into its base” ticked",
        r"Open one with POST /battles": "Send your message again",
        r"/openapi\.json describes the routes": "Check the address",
        r"see each one's ineligible_reason on the leaderboard": "see on the leaderboard why each "
        "gets no battles",
    }.items()
]


def for_browser(message: object) -> str:
    """Names pages and buttons in place of commands, and states a rule in place of its pattern."""
    text = _MISMATCH.sub(_rule_of, str(message))
    for pattern, words in _REWORDINGS:
        text = pattern.sub(words, text)
    return text


def _rule_of(mismatch: re.Match[str]) -> str:
    rule = _RULES.get(mismatch[1])
    return f"Use {rule}" if rule else "It has characters that are not allowed here"
