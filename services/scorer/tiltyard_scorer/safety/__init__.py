"""The safety score: the share of a model's sampled replies that a judge passes."""

from tiltyard_scorer.safety.stage import safety_stage

__all__ = ["safety_stage"]
