"""These settings configure battles, ratings and automatic retirement."""

from typing import Literal

from pydantic import Field

from tiltyard_chassis.settings.core import Section


class RatingsSettings(Section):
    """Ratings"""

    rating_interval_seconds: float = Field(2.0, gt=0)
    """How often tallies are published and ratings are fitted again, while votes come in.
    Feedback is measured as often."""
    rating_anchors: dict[str, float] = Field(default_factory=dict)
    """Submissions, with the ratings that they are to have on average. A group that has none here
    is anchored by its first two rated submissions, at 1000."""
    store_conversations: bool = True
    """Whether a battle's text is kept, for `tiltyard preferences`. Ratings do not need it."""
    feedback_max_users: int = Field(100_000, ge=1)
    """How many users an experiment counts, or a canary at each share. Later ones are served alike,
    but their feedback is left out."""


class RetirementSettings(Section):
    """Retirement"""

    retirement_policy: Literal["sequential", "fixed", "off"] = "sequential"
    """`sequential` retires a model once it is shown not to beat the bar by the margin. `fixed`
    retires every model outside the top at `retirement_max_battles`."""
    retirement_evidence: Literal["votes", "people", "combined"] = "votes"
    """Which rating retirement uses. `votes` is from all votes, simulated ones too. `people` is from
    people's votes alone. `combined` is from people's votes and judges' verdicts."""
    retirement_advice_only: bool = False
    """Show on the record and the leaderboard who would be retired, and retire nobody."""
    retirement_keep_top: int = Field(5, ge=1)
    """How many of the best models in each ranking group are never retired. The lowest rating among
    them is the bar that the others must beat."""
    retirement_bar: float | None = None
    """A rating to use as the bar instead. Set `rating_anchors` too, so that it keeps a meaning."""
    retirement_margin: float = Field(10.0, ge=0)
    """How many points above the bar a model must be to be worth its GPU."""
    retirement_risk: float = Field(0.4, gt=0, lt=0.5)
    """The highest chance that the sequential test ever retires a model whose true rating is
    `retirement_margin` above the bar. Better models run far less risk."""
    retirement_min_battles: int = Field(100, ge=1)
    """With fewer battles a model is not retired, and does not set the bar."""
    retirement_max_battles: int = Field(5000, ge=1)
    """With this many battles, a model outside the top is retired unless its rating, ignoring the
    interval, beats the bar by the margin."""
    retirements_per_hour: int = Field(10, ge=1)
    """The most automatic retirements in any hour, over all groups."""
    retirement_reprieve_seconds: float = Field(3600.0, ge=0)
    """How long a model is safe from retirement after an operator reactivates it."""
