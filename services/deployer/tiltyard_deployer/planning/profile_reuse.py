"""A submission takes another's profile, where nothing that affects the figures differs."""

from collections.abc import Hashable, Iterable, Iterator
from itertools import islice

from tiltyard_chassis.prompting.window import limits_of
from tiltyard_chassis.settings import Settings
from tiltyard_schemas.events.deploy import Allocated
from tiltyard_schemas.events.stress import BUILT_IN, Profiled
from tiltyard_schemas.fold.state import State
from tiltyard_schemas.fold.submission import Submission
from tiltyard_schemas.pipeline import deploy_stage

MOST_RECALLED = 100
"""Only this many torn-down submissions are searched, since each must be folded again."""


def may_reuse(settings: Settings, submission: Submission) -> bool:
    """A rerun asks for a new measurement."""
    return settings.reuse_profiles and submission.run("profile") == 1


def conditions(submission: Submission, allocation: Allocated) -> Hashable:
    """Returns all that affects the profile, which sends random tokens and ignores stop words. An
    adapter's values cost no time, so only its size counts. Truncation decides how much of a
    conversation stays in the prefix cache, whereas templates move only a few tokens."""
    artifact, quantized, serving = submission.artifact, submission.quantized, submission.deployed()
    assert artifact
    assert quantized
    params, formatter = submission.spec.generation_params, submission.spec.formatter
    return (
        artifact.weights.fingerprint or artifact.weights.folder,
        (artifact.lora_rank, artifact.lora_parameters),
        (allocation.hardware_class, allocation.gpu, allocation.gpus, allocation.price_per_gpu_hour),
        (allocation.image, serving and (serving.engine, serving.hardware)),
        (submission.spec.submission_type, limits_of(submission.spec, artifact)),
        (params.candidates, quantized.reward_model),
        (formatter.truncation_step, formatter.truncate_by_message),
    )


def measured_like(
    candidates: Iterable[Submission], like: Hashable, settings: Settings
) -> Profiled | None:
    """Returns the first profile that was measured under these conditions, naming its origin."""
    for each in candidates:
        profile, profiler = each.result("profile", Profiled), each.deployed("profiler")
        allocation = profiler and each.last_allocation(profiler.deployment or "")
        if (
            profile
            and allocation
            and _suits(profile, settings)
            and conditions(each, allocation) == like
        ):
            return profile.model_copy(update={"reused_from": each.id})
    return None


def _suits(profile: Profiled, settings: Settings) -> bool:
    """A profile from before conversations were replayed still serves for its other figures."""
    file, replayed = settings.profile_conversations, profile.conversations
    same_conversations = not replayed or replayed.source == (file.name if file else BUILT_IN)
    return profile.all_budgets == settings.profile_budgets and same_conversations


def torn_down_with_profile(state: State, submission: Submission) -> Iterator[Submission]:
    """Yields the latest torn-down submissions whose profiles could be like this one's."""
    size = submission.summary.num_parameters
    gone = sorted((e for e in state if e.torn_down), key=lambda each: each.submitted, reverse=True)
    alike = (e for e in gone if e.summary.hardware and e.summary.num_parameters == size)
    return islice(alike, MOST_RECALLED)


def being_profiled(state: State) -> set[Hashable]:
    """Returns the conditions of the profiles that have their profilers and are not finished."""
    return {
        conditions(each, allocation)
        for each in state.live()
        if each.due("profile") or each.due(deploy_stage("profiler"))
        for allocation in each.allocations.values()
        if allocation.role == "profiler" and each.artifact
    }
