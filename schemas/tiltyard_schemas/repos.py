"""A model's place is a Hugging Face repo, as people type or paste it, or a folder."""

import re
from urllib.parse import unquote

_HUB_ADDRESS = re.compile(
    r"(?:https?://)?(?:www\.)?(?:huggingface\.co|hf\.co)/([^/?#]+(?:/[^/?#]+)?)"
    r"(?:/(?:tree|commit)/([^?#]+?))?/?(?:[?#].*)?",
    re.IGNORECASE,
)
_HUB_REPO = re.compile(r"[A-Za-z0-9_][\w.-]*(/[A-Za-z0-9_][\w.-]*)?", re.ASCII)
_FOLDER = re.compile(r"/[^\x00]*|s3://[\w.-]+/[^?#\x00]*")


def is_repo_or_folder(text: str) -> bool:
    return bool(_FOLDER.fullmatch(text) or _HUB_REPO.fullmatch(text))


def split_repo(text: str) -> tuple[str, str | None]:
    """Splits `owner/name`, `owner/name@revision` or a pasted URL into a repo and a revision."""
    text = text.strip()
    if text.startswith(("/", "s3://")):
        return text, None
    if match := _HUB_ADDRESS.fullmatch(text):
        return match[1], unquote(match[2]) if match[2] else None
    repo, _, revision = text.partition("@")
    return repo.rstrip("/"), revision or None
