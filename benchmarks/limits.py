"""How long input ten times past each limit takes to be refused, under a memory cap of 1 GB."""

import sys
import tempfile
import time
from pathlib import Path

from tests.limits.cases import CASES, capped_site


def main():
    slow = []
    with tempfile.TemporaryDirectory() as home, capped_site(Path(home)) as site:
        for name, (prepare, words) in CASES.items():
            send = prepare(site)
            began = time.perf_counter()
            refusal = send()
            print(f"{name:32}{(took := time.perf_counter() - began):6.2f} s", flush=True)
            assert words in refusal, refusal
            slow += [name] * (took >= 1)
    if slow:
        sys.exit(f"Missed: {', '.join(slow)} within a second.")


if __name__ == "__main__":
    main()
