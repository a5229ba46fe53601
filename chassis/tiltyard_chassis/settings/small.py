"""The preset `small` has counts and limits that suit a CPU. `tiltyard up` chooses it."""

from typing import Any

SMALL: dict[str, Any] = {
    # Two profiles at once on the same cores would measure each other.
    "hardware": {"cpu": {"profiling_gpus": 1}},
    "calibration_tokens": 4096,
    "check_timeout_seconds": 120,
    "evaluation_concurrency": 2,
    "evaluation_slots": 1,
    "fidelity_tokens": 1024,
    "profile_samples": 4,
    "profile_max_batch_size": 4,
    "profile_timeout_seconds": 300,
    "safety_min_samples": 8,
    "safety_max_samples": 16,
    "safety_target_error": 0.14,
    "safety_concurrency": 2,
    "safety_slots": 1,
    "safety_judge_timeout_seconds": 120,
}
