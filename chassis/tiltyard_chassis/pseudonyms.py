"""An app's id for a user never enters an event or a log. A pseudonym stands for it."""

import hmac


def pseudonym(installation: str, user: str) -> str:
    """Returns the 32 hex digits that stand for a user, in every process of one installation.

    Stored text is found by it, so the formula must never change. The installation's name is on the
    bus, and whoever reads the bus can test a guess at an id.
    """
    message = user.encode(errors="surrogatepass")
    return hmac.digest(installation.encode(), message, "sha256")[:16].hex()
