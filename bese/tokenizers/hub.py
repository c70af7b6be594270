"""`hf://ORG/NAME` names a repository on the Hugging Face Hub. Its files go to huggingface_hub's cache."""

import os
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from bese.errors import InputError


def hub_name(location: str | os.PathLike) -> str | None:
    """Return the repository that a location names, or None for a path. A `Path` keeps only one slash.

    >>> hub_name("hf://org/name"), hub_name(Path("hf://org/name@v2")), hub_name("org/name")
    ('org/name', 'org/name@v2', None)
    """
    found = re.fullmatch(r"hf:/+(.*?)/*", os.fspath(location), re.IGNORECASE)
    return found[1] if found else None


def download(name: str, patterns: Sequence[str]) -> Path:
    """Return a folder with the files of `ORG/NAME` or `ORG/NAME@REVISION` that match the patterns."""
    from huggingface_hub import errors, snapshot_download, utils  # It is slow to import.

    class LateBar(utils.tqdm):  # Files that are in the cache deserve no progress bar.
        def __init__(self, *args: Any, **options: Any) -> None:
            super().__init__(*args, **options | {"delay": 2})

    repository, _, revision = name.partition("@")
    try:
        return Path(
            snapshot_download(
                repository, revision=revision or None, allow_patterns=list(patterns), tqdm_class=LateBar
            )
        )
    except errors.HFValidationError:
        cause = "that is not a repository's name. Give hf://ORG/NAME"
    except errors.GatedRepoError:
        cause = "the repository is gated. Accept its terms on the Hub, and run `hf auth login`"
    except errors.RevisionNotFoundError:
        cause = "the repository has no such revision. Check the name after the @"
    except errors.RepositoryNotFoundError:
        cause = "there is no such repository, or it is private. Check the name, or run `hf auth login`"
    except Exception as error:  # Its HTTP client's errors share no base class with its own.
        status = getattr(getattr(error.__cause__ or error, "response", None), "status_code", None)
        reason = f"HTTP {status}" if status else getattr(error, "strerror", None) or "the Hub is unreachable"
        cause = f"cannot download it ({reason}), and the cache lacks it. Check the name and the connection"
    raise InputError(f"hf://{name}: {cause}.")
