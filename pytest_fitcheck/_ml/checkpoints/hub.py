"""Fetching a model's small files from the Hugging Face Hub, and explaining why that failed."""

from __future__ import annotations

import contextlib
import errno
import re
import time
from pathlib import Path

import huggingface_hub
from huggingface_hub.errors import EntryNotFoundError, LocalEntryNotFoundError
from huggingface_hub.utils import build_hf_headers, hf_raise_for_status

from ..._core.error_kinds import causes
from ..._core.errors import Undecidable, one_line
from ..._core.rate_limit import patiently

_HUB_ID = re.compile(r"\w[\w.-]*(/\w[\w.-]*)?")
_BACKOFF_SECONDS = 60.0
_DISK_ERRORS = (errno.ENOSPC, errno.EDQUOT, errno.EROFS, errno.EACCES, errno.ENOTDIR)

_backoff_until: dict[str, float] = {}  # by endpoint, in time.monotonic() seconds


class Pinned(str):
    """A Hub id that stands for one revision, as an adapter may name its base."""

    revision = "main"


def revision_of(model: str) -> str:
    """Return the revision to ask the Hub for."""
    return model.revision if isinstance(model, Pinned) else Pinned.revision


def is_path(model: str) -> bool:
    """Return whether ``model`` is a local path: it exists, or it cannot be a Hub id."""
    return Path(model).expanduser().exists() or not _HUB_ID.fullmatch(model)


def require_hub_access(model: str, name: str = "config.json") -> None:
    """Raise the Hub's error unless it answers a request for one of the model's files.

    A download would retry for minutes after a refusal. After a time-out no request is sent for a
    while, or every model would wait as long again.
    """
    constants = huggingface_hub.constants
    if time.monotonic() < _backoff_until.get(constants.ENDPOINT, 0):
        raise TimeoutError("the last request timed out")
    if constants.HF_HUB_OFFLINE:
        raise ConnectionError("offline mode is on")
    url = huggingface_hub.hf_hub_url(model, name, revision=revision_of(model))
    session, timeout = huggingface_hub.get_session(), constants.HF_HUB_ETAG_TIMEOUT
    try:
        patiently(
            lambda: hf_raise_for_status(
                session.head(url, headers=build_hf_headers(), timeout=timeout)
            )
        )
    except Exception as error:
        if _timed_out(error):
            _backoff_until[constants.ENDPOINT] = time.monotonic() + _BACKOFF_SECONDS
        raise


def cached_file(model: str, name: str) -> Path | None:
    """Return the path of one of the model's files in the Hub's local cache, if it is there."""
    found = huggingface_hub.try_to_load_from_cache(model, name, revision=revision_of(model))
    return Path(found) if isinstance(found, str) else None


def fetch_file(model: str, name: str) -> Path | None:
    """Return the path of one of the model's files, or ``None`` if the model has no such file.

    The Hub is asked only if its local cache does not know. Raise a transient ``Undecidable`` if it
    gives no answer.
    """
    try:
        if found := huggingface_hub.try_to_load_from_cache(
            model, name, revision=revision_of(model)
        ):
            return Path(found) if isinstance(found, str) else None
        with contextlib.suppress(EntryNotFoundError):  # the download notes that in the cache
            require_hub_access(model, name)
        return Path(huggingface_hub.hf_hub_download(model, name, revision=revision_of(model)))
    except Exception as error:
        if isinstance(error, EntryNotFoundError) and not isinstance(error, LocalEntryNotFoundError):
            return None
        raise Undecidable(explain_hub_error(model, error), transient=True) from error


def revision_file(model: str) -> str:
    """Return the file in the local cache that changes when a newer revision is downloaded."""
    repository = f"models--{model.replace('/', '--')}"
    return str(Path(huggingface_hub.constants.HF_HUB_CACHE, repository, "refs", revision_of(model)))


def explain_hub_error(model: str, error: BaseException) -> str:
    """Return a message for the user that says why a request to the Hub raised ``error``."""
    chain = list(causes(error))
    kinds = {base.__name__ for link in chain for base in type(link).__mro__}
    statuses = {getattr(getattr(link, "response", None), "status_code", None) for link in chain}
    if "GatedRepoError" in kinds:
        return f"{model} is gated: accept its terms on the Hub and set HF_TOKEN"
    if 429 in statuses:
        return f"the Hub is rate-limiting requests, and {model} is not in the local cache"
    if "RepositoryNotFoundError" in kinds or statuses & {401, 404}:
        return f"{model} was not found: it is no folder, and no model on the Hub that you can see"
    if 403 in statuses:
        return f"the Hub refused access to {model} (403)"
    if huggingface_hub.constants.HF_HUB_OFFLINE:
        return f"{model} is not in the local cache, and offline mode is on"
    if _timed_out(error):
        return f"the Hub did not answer in time (HF_HUB_ETAG_TIMEOUT), and {model} is not cached"
    if disk := next((link for link in chain if getattr(link, "errno", None) in _DISK_ERRORS), None):
        return f"{model} cannot be saved in the Hub's local cache ({one_line(disk, 150)})"
    return f"the Hub is unreachable, and {model} is not cached ({one_line(chain[-1], 100)})"


def _timed_out(error: BaseException) -> bool:
    return any("Timeout" in type(link).__name__ for link in causes(error))
