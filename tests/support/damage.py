"""Damage that a disk or a careless person does to an artifact."""

import json

import httpx
import numpy as np
from xxhash import xxh3_128_hexdigest

from tiltyard_chassis.store.integrity import MANIFEST


def zeroed(data):
    """The last half is zeroed, up to 64 KiB. The size stays, and so does a shard's header."""
    count = min(len(data) // 2, 65_536)
    return data[:-count] + bytes(count)


def zero_part_of_a_shard(folder):
    """Changes it in place, and gives its name."""
    shard = max(folder.glob("*.safetensors"), key=lambda path: path.stat().st_size)
    shard.write_bytes(zeroed(shard.read_bytes()))
    return shard.name


def double_a_layers_scales(folder, layer):
    """As a faulty quantizer would: the manifest's checksums match the wrong files."""
    manifest = json.loads((folder / MANIFEST).read_text())
    for shard in folder.glob("*.safetensors"):
        data = bytearray(shard.read_bytes())
        start = 8 + int.from_bytes(data[:8], "little")
        for name, entry in json.loads(data[8:start]).items():
            if f".layers.{layer}." in name and name.endswith("weight_scale"):
                assert entry["dtype"] == "BF16"
                first, last = entry["data_offsets"]
                exponents = np.frombuffer(data, "<u2", (last - first) // 2, start + first)
                exponents += 1 << 7
        # A running engine has the old file mapped.
        shard.unlink()
        shard.write_bytes(data)
        manifest["files"][shard.name]["xxh3_128"] = xxh3_128_hexdigest(data)
    (folder / MANIFEST).write_text(json.dumps(manifest))


def serve_another_adapter(site, record, folder):
    """Has the submission's engine load the folder under the name of its own adapter."""
    words = site.engines()[record.deployment][0].cmdline()
    url, name = f"http://127.0.0.1:{words[words.index('--port') + 1]}/v1", record.artifact.name
    with httpx.Client(base_url=url, trust_env=False, timeout=60) as http:
        # The deployer may load the right one again in between.
        for _ in range(5):
            http.post("/unload_lora_adapter", json={"lora_name": name})
            body = {"lora_name": name, "lora_path": str(folder)}
            if http.post("/load_lora_adapter", json=body).is_success:
                return
    raise AssertionError("The engine did not take the other adapter.")
