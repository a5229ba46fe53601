"""`Client` calls a gateway's HTTP API from Python."""

from tiltyard.client.arena import ArenaCalls
from tiltyard.client.connection import GatewayError
from tiltyard.client.control import ControlCalls
from tiltyard.client.evaluations import EvaluationCalls
from tiltyard.client.gates import GateMissedError
from tiltyard.client.submissions import SubmissionCalls
from tiltyard.client.traffic import TrafficCalls

__all__ = ["Client", "GateMissedError", "GatewayError"]


class Client(SubmissionCalls, ControlCalls, ArenaCalls, TrafficCalls, EvaluationCalls):
    """A client has a blocking method for each route. An alias works wherever an id does.

    Every failure is a TiltyardError with a `cause` and a `remedy`.
    """
