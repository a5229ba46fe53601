"""Real models, from the Hugging Face Hub or its cache."""

from pathlib import Path

import pytest

from tests.support.needs import missing

SMOL_INSTRUCT = "HuggingFaceTB/SmolLM2-135M-Instruct"


def download(repo):
    from huggingface_hub import snapshot_download

    try:
        return Path(
            snapshot_download(
                repo,
                allow_patterns=["*.json", "*.safetensors", "*.txt", "*.jinja"],
                ignore_patterns=["*/*"],
            )
        )
    except OSError as error:
        missing(f"needs {repo} from huggingface.co: {error}")


@pytest.fixture(scope="session")
def smol_instruct():
    """The folder of SmolLM2-135M-Instruct in the Hub's cache, whose files are symbolic links."""
    return download(SMOL_INSTRUCT)
