"""What reading from and writing to the Hugging Face Hub have in common."""

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import TypeVar

from huggingface_hub import HfApi, RepoFile, errors
from huggingface_hub.utils import httpx

Result = TypeVar("Result")
LOG_IN = "Log in with `hf auth login`, or set HF_TOKEN"


def is_busy(status: int) -> bool:
    return status == 429 or status >= 500


def explain(error: Exception, repo: str, writing: bool) -> str:
    status = getattr(getattr(error, "response", None), "status_code", None)
    if isinstance(error, errors.GatedRepoError):
        return f"{repo} is gated. Accept its terms at https://huggingface.co/{repo}. {LOG_IN}."
    if isinstance(error, errors.RevisionNotFoundError):
        return f"{repo} has no such revision. Name one of its branches, tags or commits."
    if writing and status in (401, 403):
        return f"The token may not write to {repo} (HTTP {status}). {LOG_IN}, with write access to that namespace."
    if isinstance(error, errors.RepositoryNotFoundError) or status in (401, 403, 404):
        return f"{repo} was not found on the Hub, or is closed to you (HTTP {status}). Check the name. {LOG_IN}."
    if status and is_busy(status):
        return f"The Hub could not serve {repo} (HTTP {status}). Wait, then run this again: finished files are kept."
    if status:
        return f"The Hub refused a request for {repo} (HTTP {status}): {getattr(error, 'server_message', '')}"
    return f"The Hub could not be reached for {repo}. Check the connection and HF_HUB_OFFLINE, then run this again."


UNREACHABLE = (httpx.TransportError, errors.OfflineModeIsEnabled, errors.LocalEntryNotFoundError)


@contextmanager
def hub_errors(repo: str, writing: bool = False) -> Iterator[None]:
    """Turn the client's errors into one line with a remedy."""
    try:
        yield
    except errors.HFValidationError:
        raise ValueError(
            f"'{repo}' is not a Hub id. Write NAMESPACE/NAME, in letters, digits, '-', '_' and '.'."
        ) from None
    except (errors.HfHubHTTPError, *UNREACHABLE) as error:
        raise OSError(explain(error, repo, writing)) from None
    except RuntimeError as error:  # How the client reports an upload that failed after its own retries.
        raise OSError(f"A transfer for {repo} failed. Run this again: finished files are kept.") from error


def list_files(repo: str, commit: str) -> dict[str, RepoFile]:
    tree = HfApi().list_repo_tree(repo, revision=commit, recursive=True)
    return {entry.path: entry for entry in tree if isinstance(entry, RepoFile)}


def with_retries(write: Callable[[], Result], repo: str) -> Result:
    """Repeat a whole write after a 429, a 5xx or a dropped connection. The client itself retries only some requests."""
    with hub_errors(repo, writing=True):
        for pause in (1, 4):
            try:
                return write()
            except (errors.HfHubHTTPError, httpx.TransportError) as error:
                if isinstance(error, errors.HfHubHTTPError) and not is_busy(error.response.status_code):
                    raise
                time.sleep(pause)
        return write()
