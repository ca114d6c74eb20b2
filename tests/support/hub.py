"""Model downloads for the tests marked `hub`."""

import functools
from pathlib import Path

import pytest


@functools.cache
def _why_unreachable(repo, filename):
    from huggingface_hub import get_hf_file_metadata, hf_hub_url

    try:
        get_hf_file_metadata(hf_hub_url(repo, filename), timeout=10)
    except Exception as error:
        return f"{type(error).__name__}: {error}"
    return None


def require_hub(repo, filename="config.json"):
    """Skip the test unless the hub serves this file."""
    if reason := _why_unreachable(repo, filename):
        pytest.skip(f"the Hugging Face hub does not serve {repo} here ({reason[:120]})")


def hub_file(repo, filename):
    from huggingface_hub import hf_hub_download

    require_hub(repo, filename)
    return Path(hf_hub_download(repo, filename))
