"""The manifest lists an artifact's contents. It is written last, and marks it complete."""

import json
from collections import Counter
from collections.abc import Mapping
from contextlib import suppress
from typing import TypedDict

from xxhash import xxh3_128_hexdigest

from tiltyard_chassis.store import Store
from tiltyard_chassis.store.integrity import MANIFEST, FileEntry, damage_to
from tiltyard_quantizer.calibration import Calibration
from tiltyard_quantizer.inspection.checkpoint import CONFIG, TOKENIZER
from tiltyard_quantizer.inspection.configs import architecture, context_length
from tiltyard_quantizer.planning.plan import Plan
from tiltyard_quantizer.planning.warnings import warnings_of
from tiltyard_quantizer.writing.receipts import Receipt

# Increase a profile's when a change alters its values, so that old artifacts are not reused.
# A profile that is not listed has version 1.
ROUNDING_VERSIONS = {"fp8": 2, "w4a16": 2, "w4a16-calibrated": 2}


class Manifest(TypedDict):
    """docs/quantizer.md describes each field."""

    manifest_version: int
    fingerprint: str
    source: str
    revision: str | None
    merged_into: str | None
    profile: str
    group_size: int | None
    calibration: str | None
    rounding_version: int
    architecture: str
    context_length: int | None
    num_parameters: int
    quantized_parameters: int
    source_bytes: int
    size_bytes: int
    loaded_bytes: int
    device: str
    threads: int
    resumed_shards: int
    reused_from: str | None
    seconds: dict[str, float]
    files: dict[str, FileEntry]
    relative_errors: dict[str, float]
    kept: dict[str, str]
    warnings: list[str]


def rounding_version(plan: Plan) -> int:
    scheme = plan.selection.scheme
    return 1 if scheme and scheme.absmax_scales else ROUNDING_VERSIONS.get(plan.profile, 1)


def stored_rounding_version(store: Store, folder: str) -> int | None:
    """Returns None if the manifest cannot be read. 0.1.0's have no such field."""
    with suppress(ValueError, TypeError, AttributeError):
        return int(json.loads(store.read(f"{folder}/{MANIFEST}") or b"").get("rounding_version", 1))
    return None


def fingerprint_of(plan: Plan, calibration: Calibration | None) -> str:
    """Returns a hash that two runs share only if their files are interchangeable."""
    text = calibration and calibration.name
    facts = repr((rounding_version(plan), plan.checkpoint.source.version, plan.profile, text))
    headers = b"".join(shard.header for shard in plan.shards)
    built = (
        b"" if TOKENIZER in plan.checkpoint.source.files else plan.small_files.get(TOKENIZER, b"")
    )
    config = plan.small_files.get(CONFIG, b"")
    return xxh3_128_hexdigest(facts.encode() + headers + config + built)


def make_manifest(
    plan: Plan,
    receipts: Mapping[str, Receipt],
    calibration: Calibration | None,
    device: str,
    threads: int,
) -> Manifest:
    checkpoint, scheme = plan.checkpoint, plan.selection.scheme
    ordered = {shard.file: receipts[shard.file] for shard in plan.shards}
    files = {name: FileEntry(size=r["size"], xxh3_128=r["xxh3_128"]) for name, r in ordered.items()}
    for name, data in plan.small_files.items():
        files[name] = FileEntry(size=len(data), xxh3_128=xxh3_128_hexdigest(data))
    phases = ("read", "quantize", "checksum", "write")
    return Manifest(
        manifest_version=1,
        fingerprint=fingerprint_of(plan, calibration),
        source=checkpoint.source.name,
        revision=checkpoint.source.revision,
        merged_into=checkpoint.merged_into,
        profile=plan.profile,
        group_size=scheme.group_size or None if scheme else None,
        calibration=calibration.name if calibration else None,
        rounding_version=rounding_version(plan),
        architecture=architecture(checkpoint.config),
        context_length=context_length(checkpoint.config),
        num_parameters=checkpoint.num_parameters,
        quantized_parameters=sum(step.tensor.elements for step in plan.steps if step.quantizes),
        source_bytes=plan.source_size,
        size_bytes=plan.size,
        loaded_bytes=plan.loaded_size,
        device=device,
        threads=threads,
        resumed_shards=0,
        reused_from=None,
        seconds={p: round(sum(r["seconds"][p] for r in ordered.values()), 3) for p in phases},
        files=files,
        relative_errors={k: v for r in ordered.values() for k, v in r["relative_errors"].items()},
        kept=plan.selection.kept,
        warnings=warnings_of(plan),
    )


def refreshed(manifest: Manifest, plan: Plan) -> Manifest:
    """Returns an identical artifact's manifest with what its release may not have recorded."""
    return {
        **manifest,
        "rounding_version": rounding_version(plan),
        "source_bytes": plan.source_size,
        "loaded_bytes": plan.loaded_size,
        "warnings": warnings_of(plan),
    }


def write_manifest(store: Store, folder: str, manifest: Manifest) -> None:
    store.write(f"{folder}/{MANIFEST}", json.dumps(manifest, indent=2).encode() + b"\n")


def complete_manifest(store: Store, folder: str, fingerprint: str) -> Manifest | None:
    """Returns the manifest if it has this fingerprint and every file has its listed size."""
    try:
        manifest: Manifest = json.loads(store.read(f"{folder}/{MANIFEST}") or b"")
        if manifest["fingerprint"] != fingerprint:
            return None
        wanted = {(f"{folder}/{name}", file["size"]) for name, file in manifest["files"].items()}
    except (ValueError, KeyError, TypeError, AttributeError):
        return None
    return manifest if wanted <= set(store.files(folder)) else None


def intact_manifest(store: Store, folder: str, fingerprint: str) -> Manifest | None:
    """Returns the manifest of a complete artifact, if every file also has its listed checksum."""
    manifest = complete_manifest(store, folder, fingerprint)
    with suppress(KeyError):
        if manifest and not damage_to(store, folder, manifest["files"]):
            return manifest
    return None


def summary(manifest: Manifest) -> list[str]:
    errors, total = manifest["relative_errors"], manifest["num_parameters"]
    how = "reused" if manifest["reused_from"] else f"on {manifest['device']}"
    if manifest["resumed_shards"]:
        how += f", resumed after {manifest['resumed_shards']} of its shards"
    lines = [
        f"{manifest['profile']}: {manifest['source_bytes'] / 1e6:,.1f} MB to "
        f"{manifest['size_bytes'] / 1e6:,.1f} MB in {manifest['seconds']['total']:.2f} s, {how}.",
        f"Quantized {len(errors):,} matrices: "
        f"{manifest['quantized_parameters'] / total:.0%} of {total:,} parameters.",
    ]
    if base := manifest.get("merged_into"):
        lines.insert(0, f"Merged the adapter into {base}.")
    if errors:
        worst = max(errors, key=errors.__getitem__)
        lines.append(f"The largest relative error is {errors[worst]:.2%}, in {worst}.")
    examples = {reason: name for name, reason in reversed(manifest["kept"].items())}
    for reason, count in Counter(manifest["kept"].values()).items():
        more = f" and {count - 1:,} more" if count > 1 else ""
        lines.append(f"Kept {examples[reason]}{more}: {reason}.")
    return lines
