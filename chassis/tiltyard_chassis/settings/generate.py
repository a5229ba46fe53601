"""`python -m tiltyard_chassis.settings.generate docs/settings.md` writes the settings page."""

import json
import sys
from pathlib import Path
from typing import Any

from pydantic import BaseModel, TypeAdapter

from tiltyard_chassis.settings import Settings
from tiltyard_chassis.settings.deploy import HardwareClass
from tiltyard_chassis.settings.endpoints import Endpoint
from tiltyard_chassis.settings.small import SMALL
from tiltyard_chassis.settings.webhooks import Webhook

INTRODUCTION = """\
# Settings

<!-- Written by `make schemas` from the settings' own descriptions. -->

Each setting is a variable, such as `TILTYARD_GRACE_SECONDS=600`, or a key in one TOML file, such as
`grace_seconds = 600`. The file is `TILTYARD_CONFIG`, or else `settings.toml` under `home`.
A variable wins over the file, and the file over the preset. In a variable, write a list or a table
as JSON. `none` switches off a setting that may be absent. Give every service the same settings.

```toml
bus = "kafka://kafka-0:9092,kafka-1:9092"
local_roots = ["/data/checkpoints"]

[hardware.h100]
gpu = "NVIDIA H100"
memory_gb = 80
price_per_gpu_hour = 2.5
serving_gpus = 16
profiling_gpus = 2
```
"""


def page() -> str:
    sections = [(str(each.__doc__), each) for each in Settings.__bases__]
    sections.append(("A hardware class", HardwareClass))
    sections.append(("An endpoint", Endpoint))
    sections.append(("A webhook", Webhook))
    return INTRODUCTION + "".join(_section(title, model) for title, model in sections)


def _section(title: str, model: type[BaseModel]) -> str:
    lines = [f"\n## {title}\n", "| Setting | Default | |", "|---|---|---|"]
    for name, field in model.model_fields.items():
        default = "required"
        if not field.is_required():
            default = _format_default(field.get_default(call_default_factory=True))
        if name in SMALL:
            default += f"; `small`: {_format_default(SMALL[name])}"
        meaning = " ".join((field.description or "").split()).replace("|", "\\|")
        lines.append(f"| `{name}` | {default} | {meaning} |")
    return "\n".join(lines) + "\n"


def _format_default(value: Any) -> str:
    dumped = TypeAdapter(Any).dump_python(value, mode="json", exclude_defaults=True)
    return "none" if value is None else f"`{json.dumps(dumped)}`"


if __name__ == "__main__":
    Path(sys.argv[1]).write_text(page(), encoding="utf-8")
