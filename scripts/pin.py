"""Write constraints.txt: the versions in this environment, resolved for every platform.

Arguments go to `uv pip compile`, so `--upgrade` or `--upgrade-package NAME` moves pins forward.
"""

import subprocess
import sys
import tempfile
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
CONSTRAINTS = ROOT / "constraints.txt"
PIP = [sys.executable, "-m", "uv", "pip"]
HEADER = "# The versions that are tested, for Python 3.11 to 3.13. Written by `make constraints`.\n"


def main():
    installed = subprocess.check_output(
        [*PIP, "freeze", "-q", "--exclude-editable", "--python", sys.executable], text=True
    )
    # torch's CPU build is `2.x+cpu`, which only its own index has.
    versions = dict(line.split("+")[0].split("==") for line in installed.split() if "==" in line)
    earlier = CONSTRAINTS.read_text().splitlines() if CONSTRAINTS.exists() else []
    preferred = [f"{name}=={version}" for name, version in versions.items()]
    preferred += [line for line in earlier if line.split("==")[0] not in versions]

    with tempfile.TemporaryDirectory() as folder:
        # uv keeps the versions that it finds in its output file, wherever they still resolve.
        output = Path(folder, "pins.txt")
        output.write_text("\n".join(preferred))
        wanted = ["pyproject.toml", "--extra", "engine", "--extra", "cuda", "--group", "dev"]
        everywhere = ["--universal", "--python-version", "3.11", "--fork-strategy", "fewest"]
        plain = ["-q", "--no-header", "--no-annotate", "-o", str(output)]
        subprocess.run(
            [*PIP, "compile", *wanted, *everywhere, *plain, *sys.argv[1:]], cwd=ROOT, check=True
        )
        CONSTRAINTS.write_text(HEADER + output.read_text())


if __name__ == "__main__":
    main()
