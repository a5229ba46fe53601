from datetime import UTC, datetime, timedelta

import pytest

from tiltyard_gateway.usage import usage
from tiltyard_schemas import (
    Allocated,
    DeactivationRequested,
    DeploymentRemoved,
    Event,
    Quantized,
    SubmissionCreated,
    TeardownRequested,
    TornDown,
)
from tiltyard_schemas.events.quantize import Artifact
from tiltyard_schemas.fold.state import State


def at(hour):
    return datetime(2030, 1, 1, tzinfo=UTC) + timedelta(hours=hour)


def begun(owner, size, **labels):
    artifact = Artifact(
        folder=f"f{size}", profile="fp8", architecture="A", num_parameters=1, size_bytes=size
    )
    return SubmissionCreated(model_repo="o/n", developer_uid=owner, labels=labels), Quantized(
        artifact=artifact
    )


def allocated(name, gpus, price, **rest):
    fields = {"hardware_class": "c", "gpu": "G", "context_length": 1}
    return Allocated(deployment=name, gpus=gpus, price_per_gpu_hour=price, **fields, **rest)


# kept:    2 GPUs at 3 from hour 0, on two replicas from hour 6; a profiler for an hour.
# retired: 1 GPU at 2 from hour 2; retired at hour 5 with a fifth of its battles; gone at hour 6.
# free:    1 GPU with no price from hour 8.
HISTORY = [
    ("kept", 0, *begun("ann", 100, team="red", run="1"), allocated("k", 2, 3)),
    ("kept", 1, allocated("k-p", 2, 3, role="profiler")),
    ("kept", 2, DeploymentRemoved(deployment="k-p")),
    ("kept", 6, allocated("k", 2, 3, version=2, min_replicas=2, max_replicas=4)),
    ("retired", 2, *begun("ann", 10, team="blue"), allocated("r", 1, 2)),
    (
        "retired",
        5,
        DeactivationRequested(seen=0, evidence={"num_battles": 1000, "max_battles": 5000}),
    ),
    ("retired", 6, TeardownRequested(), TornDown()),
    ("free", 8, *begun("bob", 1), allocated("f", 1, None)),
]


@pytest.mark.parametrize(
    ("by", "since", "expected"),
    [
        ("owner", None, {"ann": (2, 34, 98, 0, 100, 12), "bob": (1, 2, None, 2, 1, 0)}),
        ("owner", at(5.5), {"ann": (2, 17.5, 52, 0, 100, 0), "bob": (1, 2, None, 2, 1, 0)}),
        (
            "stage",
            None,
            {
                "serve": (3, 34, 92, 2, 0, 12),
                "profile": (1, 2, 6, 0, 0, 0),
                "quantize": (2, 0, None, 0, 101, 0),
            },
        ),
        (
            "label:team",
            None,
            {
                "team=red": (1, 30, 90, 0, 100, 0),
                "team=blue": (1, 4, 8, 0, 0, 12),
                "(none)": (1, 2, None, 2, 1, 0),
            },
        ),
    ],
)
def test_usage_agrees_with_a_history_whose_totals_are_known(by, since, expected):
    state = State()
    for subject, hour, *payloads in HISTORY:
        for payload in payloads:
            state.apply(Event(str(hour), "test", subject, payload, at(hour)))
    rows = usage(state, by, since, at(10))
    assert {row.key: tuple(dict(row).values())[1:] for row in rows} == expected


def test_a_replica_on_cpus_costs_its_price_and_has_no_gpu_hours():
    state, created = State(), begun("ann", 1)[0]
    for payload in (created, allocated("d", 0, 0.5, min_replicas=2, max_replicas=3)):
        state.apply(Event("0", "test", "cpu", payload, at(0)))
    (row,) = usage(state, "owner", at(4), at(10))
    assert (row.gpu_hours, row.cost) == (0, 6)
