"""An earlier release's own code reads a canary's request."""

import os
import subprocess
import sys
from datetime import UTC, datetime

from tiltyard_schemas import Event, ShareRequested

DECODE = """
import sys
from tiltyard_schemas import Topic, decode
decode(sys.stdin.buffer.read(), Topic.CONTROL, None)
"""


def test_it_takes_a_share_for_a_newer_version_and_never_for_a_promotion(earlier_release):
    """That error is the one on which its reaper stops deleting."""
    event = Event("1", "test", "new", ShareRequested(alias="prod", share=0.05), datetime.now(UTC))
    done = subprocess.run(
        [sys.executable, "-c", DECODE],
        input=event.encode(),
        env=os.environ | earlier_release,
        capture_output=True,
    )
    assert b"NewerVersionError: tiltyard.PromotionRequested.v2" in done.stderr
