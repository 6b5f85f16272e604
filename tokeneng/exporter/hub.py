"""What reading from and writing to the Hugging Face Hub have in common."""

import contextlib
import json
import logging
import re
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import huggingface_hub as hub
from huggingface_hub import HfApi, RepoFile, errors
from huggingface_hub.utils import httpx, parse_ratelimit_headers

from ..plumbing.progress import LateProgress, NoProgress

LOG_IN = "Log in with `hf auth login`, or set HF_TOKEN"
LONGEST_WAIT = 360  # In seconds. The Hub's rate limits reset every five minutes.
UNREACHABLE = (
    httpx.TransportError,
    errors.OfflineModeIsEnabled,
    errors.LocalEntryNotFoundError,
    errors.RevisionResolutionError,
)
# The client parses some replies before it reads their status, so a proxy's error page is a JSONDecodeError.
# It reports an upload that failed after its own retries as a RuntimeError.
FAILURES = (errors.HfHubHTTPError, json.JSONDecodeError, RuntimeError, *UNREACHABLE)


def http_error(error: BaseException | None) -> Any:
    """The reply that an error goes back to, if there was one."""
    while error is not None and not isinstance(error, errors.HfHubHTTPError):
        error = error.__cause__
    return error


def is_passing(error: Exception) -> bool:
    """Whether the same request may succeed soon."""
    if reply := http_error(error):
        return reply.response.status_code == 429 or reply.response.status_code >= 500
    return isinstance(error, json.JSONDecodeError | httpx.TransportError) or isinstance(
        error.__cause__, httpx.TransportError
    )


def is_over_quota(error: Exception) -> bool:
    message = getattr(http_error(error), "server_message", None) or ""
    return bool(re.search(r"quota|storage (space|limit)", message, re.IGNORECASE))


def explain(error: Exception, repo: str, writing: bool) -> str:
    reply = http_error(error)
    status = reply.response.status_code if reply else None
    said = " ".join((reply and reply.server_message or "").split())[:200]
    if isinstance(reply, errors.GatedRepoError):
        return f"{repo} is gated. Accept its terms at https://huggingface.co/{repo}. {LOG_IN}."
    if isinstance(reply, errors.RevisionNotFoundError):
        return f"{repo} has no such revision. Name one of its branches, tags or commits."
    if status != 429 and is_over_quota(error):
        return f"The storage quota for {repo} is full. Free some space, or push elsewhere. The Hub said: {said}"
    if writing and status in (401, 403):
        return f"The token may not write to {repo} (HTTP {status}: {said}). {LOG_IN}, with write access there."
    if isinstance(reply, errors.RepositoryNotFoundError) or status in (401, 403, 404):
        return f"{repo} was not found on the Hub, or is closed to you (HTTP {status}). Check the name. {LOG_IN}."
    if (status or isinstance(error, json.JSONDecodeError)) and is_passing(error):
        cause = f"HTTP {status}" if status else "it sent an error page"
        return f"The Hub could not serve {repo} ({cause}). Wait, then run this again: finished files are kept."
    if status:
        return f"The Hub refused a request for {repo} (HTTP {status}): {said}"
    if isinstance(error, RuntimeError):
        return f"A transfer for {repo} failed. Run this again: finished files are kept."
    return f"The Hub could not be reached for {repo}. Check the connection and HF_HUB_OFFLINE, then run this again."


@contextlib.contextmanager
def hub_errors(repo: str, writing: bool = False) -> Iterator[None]:
    """Turn the client's errors into one line with a remedy."""
    try:
        yield
    except errors.HFValidationError:
        raise ValueError(
            f"'{repo}' is not a Hub id. Write NAMESPACE/NAME, in letters, digits, '-', '_' and '.'."
        ) from None
    except FAILURES as error:
        raise OSError(explain(error, repo, writing)) from None


def requested_wait(error: Exception) -> int:
    """In seconds."""
    headers = reply.response.headers if (reply := http_error(error)) else {}
    if (limit := parse_ratelimit_headers(headers)) and limit.remaining == 0:
        return limit.reset_in_seconds + 1
    return int(wait) if (wait := headers.get("Retry-After", "").strip()).isdigit() else 0


def with_retries[Result](request: Callable[[], Result], repo: str, writing: bool = True) -> Result:
    """Repeat a whole exchange after a 429, a 5xx or a dropped connection. The client retries only some requests."""
    with hub_errors(repo, writing):
        for pause in (1, 4):
            try:
                return request()
            except FAILURES as error:
                if not is_passing(error) or (wait := requested_wait(error)) > LONGEST_WAIT:
                    raise
                if wait:
                    logging.getLogger("tokeneng").warning("The Hub asks for a wait of %d seconds.", wait)
                time.sleep(max(wait, pause))
        return request()


def list_files(repo: str, commit: str) -> dict[str, RepoFile]:
    tree = HfApi().list_repo_tree(repo, revision=commit, recursive=True)
    return {entry.path: entry for entry in tree if isinstance(entry, RepoFile)}


def cached_files(repo: str, revision: str | None) -> tuple[str, dict[str, RepoFile] | Path] | None:
    """The cached listing tells a file that was never downloaded from one that the repository lacks."""
    with contextlib.suppress(errors.RevisionResolutionError, errors.LocalEntryNotFoundError):
        commit = HfApi().resolve_revision(repo, revision=revision, local_files_only=True).resolved
        with contextlib.suppress(errors.CachedRepoTreeNotFoundError):
            return commit, {file.path: file for file in hub.get_cached_repo_tree(repo, revision=commit)}
        return commit, Path(hub.snapshot_download(repo, revision=commit, local_files_only=True))
    return None


def find_files(repo: str, revision: str | None) -> tuple[str, dict[str, RepoFile] | Path]:
    """A revision's commit and files. If the Hub is away, they come from the cache, perhaps only as a folder."""

    def attempt() -> tuple[str, dict[str, RepoFile] | Path]:
        try:
            commit = str(HfApi().model_info(repo, revision=revision, timeout=30).sha)
            files = list_files(repo, commit)
        except FAILURES as error:
            is_away = is_passing(error) or not http_error(error)
            if is_away and (cached := cached_files(repo, revision)):
                return cached
            raise
        with contextlib.suppress(OSError):  # It caches the revision and the listing.
            small = ["config.json", "adapter_config.json"]  # It warns if no file matches.
            hub.snapshot_download(repo, revision=revision, allow_patterns=small, tqdm_class=NoProgress)
        return commit, files

    return with_retries(attempt, repo, writing=False)


def download_files(repo: str, commit: str, names: Sequence[str]) -> list[Path]:
    def download(name: str) -> Path:
        return Path(hub.hf_hub_download(repo, name, revision=commit, tqdm_class=LateProgress))

    with hub_errors(repo), ThreadPoolExecutor(8) as pool:
        return list(pool.map(download, names))
