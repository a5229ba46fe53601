"""A request with an idempotency key has one effect, however often and to whichever replica it goes.

The key is the `id` of the events that the request publishes, and the fold counts an event once. So
the gateway stores no keys, and a restart forgets none.
"""

from tiltyard_chassis.runtime.context import Context
from tiltyard_gateway.http.auth import Caller
from tiltyard_schemas import Payload


def is_repeat(context: Context, caller: Caller, subject: str, data: Payload) -> bool:
    """Says whether the view has an event of this type and subject under the caller's key."""
    if (key := caller.idempotency_key) is None:
        return False
    return context.view.state.has_seen(context.event(subject, data, id=key, source=caller.source))


async def why_void(context: Context, caller: Caller, subject: str, request: Payload) -> str | None:
    """Publishes a control event, and says why it is void. A repeat gets the first's answer."""
    key = caller.idempotency_key
    return (await context.request(subject, request, id=key, source=caller.source)).void
