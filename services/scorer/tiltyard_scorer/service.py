"""The scorer consumes StressChecked and RerunRequested, and publishes safety scores and default
evaluations. It consumes EvaluationRequested, and publishes transcripts and Evaluated.
It also consumes BattleJudged and Evaluated, and publishes tallies and ratings.
It consumes FeedbackGiven, publishes what that shows, and rolls back canaries that are worse."""

from functools import partial

from tiltyard_chassis.evaluations.registry import Evaluations
from tiltyard_chassis.runtime.context import Context
from tiltyard_chassis.runtime.controller import control
from tiltyard_chassis.runtime.service import Service
from tiltyard_chassis.state.rating_details import RatingDetails
from tiltyard_scorer.evaluation.queue import EvaluationQueue
from tiltyard_scorer.evaluation.stage import evaluation_handler
from tiltyard_scorer.evaluation.supervisor import supervise
from tiltyard_scorer.feedback.loop import FeedbackLoop
from tiltyard_scorer.ratings.loop import keep_ratings
from tiltyard_scorer.safety.stage import safety_handler


def build(context: Context) -> Service:
    evaluations, details = Evaluations(context), RatingDetails(context.bus)
    return Service(
        handlers=[safety_handler(context), evaluation_handler(context, evaluations)],
        loops=[
            details.run,
            partial(keep_ratings, context, details),
            FeedbackLoop(context, details).run,
            evaluations.run,
            partial(control, context, partial(supervise, context, evaluations)),
        ],
        queues=[EvaluationQueue(context, evaluations)],
    )
