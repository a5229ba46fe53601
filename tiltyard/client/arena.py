"""These client methods cover battles, the leaderboard, preference data and experiments."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from tiltyard.client.connection import Connection, lines_of, segment
from tiltyard.client.submissions import as_conversation
from tiltyard_chassis.errors import PermanentError
from tiltyard_schemas import ChatRequest
from tiltyard_schemas.api.arena import (
    Battle,
    ExperimentRecord,
    GroupJudge,
    Pairing,
    Preference,
    Revealed,
    Standing,
)
from tiltyard_schemas.api.erasures import MAX_USERS, Forgotten


class ArenaCalls(Connection):
    def battle(
        self,
        message: str | ChatRequest | Sequence[Mapping[str, Any]],
        *,
        models: Sequence[str] = (),
        **among: str | None,
    ) -> Battle:
        """Opens a battle on a message, a conversation or OpenAI's messages.

        An operator may name one or both `models`. `among` may name a `ranking_group`, or an
        `experiment`. With a `user`, `forget` can find the text.
        """
        body: dict[str, Any] = among | ({"models": models} if models else {})
        if isinstance(message, str | ChatRequest):
            body["conversation"] = as_conversation(message).model_dump(mode="json")
        else:
            body["messages"] = message
        return Battle.model_validate(self._call("POST", "/battles", body))

    def pairing(self, **among: str | None) -> Pairing:
        """Picks two models for an app that gets their replies itself, and then calls `vote`."""
        return Pairing.model_validate(self._call("GET", "/battles/pairing", **among))

    def vote(self, battle_id: str, winner: str, *, simulated: bool = False) -> Revealed:
        """Votes on a battle. `winner` is `a`, `b`, `tie` or `both_bad`. See `counted`."""
        body = {"winner": winner, "simulated": simulated}
        answer = self._call("POST", f"/battles/{segment(battle_id)}/vote", body)
        return Revealed.model_validate(answer)

    def leaderboard(self, limit: int | None = None, **query: Any) -> list[Standing]:
        """Returns standings, by any of `ranking_group`, `status`, `search`, `sort`, `reverse`.
        With `evidence="people"`, they rest on people's votes alone."""
        return list(map(Standing.model_validate, self._pages("/leaderboard", limit, query)))

    def judges(self, ranking_group: str | None = None) -> list[GroupJudge]:
        """Returns each judge's agreement with people's votes, and its weight."""
        found = self._call("GET", "/leaderboard/judges", ranking_group=ranking_group)
        return list(map(GroupJudge.model_validate, found))

    def preferences(
        self,
        name: str | None,
        *,
        simulated: bool = False,
        format: str = "text",
        since: str | None = None,
    ) -> Iterator[Preference]:
        """Yields a submission's pairs, or with None those of all the caller's submissions.
        `format` is `text` or `messages`, and `since` is a time or an age such as `7d`."""
        path = "/preferences" if name is None else f"/submissions/{segment(name)}/preferences"
        with self._stream("GET", path, simulated=simulated, format=format, since=since) as response:
            for pair in map(Preference.model_validate_json, lines_of(response.iter_bytes())):
                if pair.time is None and (since or format != "text"):
                    raise PermanentError(
                        "The gateway is too old to export by format or time.", "Upgrade it."
                    )
                yield pair

    def forget(self, users: str | int | Sequence[str | int]) -> list[Forgotten]:
        """Erases the text of these users' battles. Their votes still count."""
        every, answers = [users] if isinstance(users, str | int) else list(users), []
        for start in range(0, len(every), MAX_USERS):
            answers += self._call("POST", "/users/forget", {"users": every[start:][:MAX_USERS]})
        return list(map(Forgotten.model_validate, answers))

    def create_experiment(
        self, name: str, arms: Sequence[str], weights: Sequence[float] | None = None
    ) -> ExperimentRecord:
        """Defines an experiment. The first arm is the baseline, and by default all are equal."""
        body = {"name": name, "arms": arms, **({} if weights is None else {"weights": weights})}
        return ExperimentRecord.model_validate(self._call("POST", "/experiments", body))

    def advance_experiment(self, name: str, step: str) -> ExperimentRecord:
        """Changes an experiment's status. `step` is `start`, `freeze` or `end`."""
        path = f"/experiments/{segment(name)}/{segment(step)}"
        return ExperimentRecord.model_validate(self._call("POST", path))

    def experiment(self, name: str) -> ExperimentRecord:
        return ExperimentRecord.model_validate(self._call("GET", f"/experiments/{segment(name)}"))

    def experiments(self) -> list[ExperimentRecord]:
        return list(map(ExperimentRecord.model_validate, self._call("GET", "/experiments")))

    def arm(self, experiment: str, user: str) -> str:
        """Returns the submission that this user is assigned to."""
        answer = self._call("GET", f"/experiments/{segment(experiment)}/arm", user=user)
        return str(answer["submission_id"])
