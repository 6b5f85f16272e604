"""A Hub repository that an export is pushed to, and whether that is allowed."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from pathlib import Path

from huggingface_hub import HfApi, RepoFile, errors, get_token, hf_hub_download
from huggingface_hub.utils import validate_repo_id

from ..checkpoint.manifest import MANIFEST, Manifest
from .hub import LOG_IN, list_files
from .processing import LOADABLE


@dataclass
class Destination:
    repo: str
    private: bool
    commit: str | None = None  # None until the repository exists.
    files: dict[str, RepoFile] = field(default_factory=dict)
    earlier: Manifest | None = None  # Of the export that it holds.

    def strangers(self) -> list[str]:
        """The files that tokeneng did not put there and that cannot stay. An export's owner may add others."""
        if self.earlier is None:
            return [name for name in self.files if name != ".gitattributes"]
        return [name for name in self.files if name not in self.earlier.files and LOADABLE.fullmatch(name)]

    def leftovers(self, manifest: Manifest) -> list[str]:
        ours = [name for name in self.files if self.earlier and name in self.earlier.files]
        return sorted({*ours, *self.strangers()} - {*manifest.files, MANIFEST})


def open_destination(repo: str, source_repos: Iterable[str], public: bool, overwrite_repo: bool) -> Destination:
    """Look at a repository without changing it, and raise if a push there is not allowed."""
    validate_repo_id(repo)
    if not get_token():
        raise OSError(f"Pushing needs a Hub token. {LOG_IN}.")
    api = HfApi()
    found = Destination(repo if "/" in repo else f"{api.whoami()['name']}/{repo}", not public)
    names = {found.repo.casefold()}
    try:
        info = api.model_info(found.repo)
        found = Destination(info.id, bool(info.private), info.sha, list_files(info.id, str(info.sha)))
    except errors.RepositoryNotFoundError as error:
        if isinstance(error, errors.GatedRepoError):
            raise
    if {name.casefold() for name in source_repos} & {*names, found.repo.casefold()}:
        raise ValueError(
            f"{found.repo} is the source's own repository, which is never written to. Choose another name."
        )
    if not found.private and not public:
        raise ValueError(f"{found.repo} is public. Pass --public to publish there, or choose another name.")
    if MANIFEST in found.files:
        found.earlier = Manifest.read(Path(hf_hub_download(found.repo, MANIFEST, revision=found.commit)).parent)
    if (strangers := found.strangers()) and not overwrite_repo:
        raise ValueError(
            f"{found.repo} holds files that are not a tokeneng export, such as {strangers[0]}. "
            "Pass --overwrite-repo to delete them, or choose another name."
        )
    return found
