"""Finds a model's files on the Hugging Face hub, or in its cache, without downloading weights."""

import re
from dataclasses import dataclass
from pathlib import Path

import huggingface_hub as hub
from huggingface_hub import constants, errors
from huggingface_hub.hf_api import RepoFile

from selfcorrect.errors import InputError, describe
from selfcorrect.models.contents import File, is_weights, local_file, relevant

_TIMEOUT_SECONDS = 30


@dataclass(frozen=True)
class HubFiles:
    repo: str
    commit: str
    files: tuple[File, ...]

    def missing(self) -> list[File]:
        """The files that this machine's cache lacks."""
        return [
            file
            for file in self.files
            if not isinstance(hub.try_to_load_from_cache(self.repo, file.name, revision=self.commit), str)
        ]

    def fetch(self, files: list[File], token: str | None = None) -> None:
        hub.snapshot_download(
            self.repo, revision=self.commit, allow_patterns=[file.name for file in files], token=token
        )

    def folder(self) -> Path:
        """Where the files lie in this machine's cache, once they are downloaded."""
        return Path(hub.hf_hub_download(self.repo, self.files[-1].name, revision=self.commit)).parent


def _status(error: Exception) -> int | None:
    return error.response.status_code if isinstance(error, errors.HfHubHTTPError) else None


def _explain(error: Exception, repo: str, revision: str | None) -> InputError:
    status = _status(error)
    if isinstance(error, errors.GatedRepoError):
        return InputError(f"{repo} is gated. Accept its terms on huggingface.co, and set HF_TOKEN.")
    if revision and status == 404 and not isinstance(error, errors.RepositoryNotFoundError):
        return InputError(f"{repo} has no revision {revision!r}. Its branches are listed on its hub page.")
    if status in (401, 403, 404):
        return InputError(
            f"{repo} is neither a folder nor a model that the hub lets you read (HTTP {status}). "
            "Check its spelling; for a private model, set HF_TOKEN."
        )
    name = f"{repo}@{revision}" if revision else repo
    return InputError(
        f"{name} is neither a folder nor whole in the cache, and the hub cannot be reached ({describe(error)[:120]}). "
        "Check its spelling, the connection and HF_HUB_OFFLINE."
    )


def _from_hub(repo: str, revision: str | None) -> HubFiles:
    api = hub.HfApi()
    commit = api.model_info(repo, revision=revision, timeout=_TIMEOUT_SECONDS).sha
    assert commit is not None
    listed = {entry.path: entry for entry in api.list_repo_tree(repo, revision=commit) if isinstance(entry, RepoFile)}
    files = []
    for entry in map(listed.__getitem__, relevant(listed)):
        if is_weights(entry.path) and entry.lfs:
            files.append(File(entry.path, entry.size, entry.lfs.sha256))
        else:
            # Asked for by its revision's name, the cache also notes the commit, for runs offline.
            name = revision if entry.path.endswith("config.json") else commit
            hub.hf_hub_download(repo, entry.path, revision=name)
            files.append(local_file(Path(hub.hf_hub_download(repo, entry.path, revision=commit))))
    return HubFiles(repo, commit, tuple(files))


def _from_cache(repo: str, revision: str | None) -> HubFiles | None:
    for marker in ("adapter_config.json", "config.json"):
        if isinstance(cached := hub.try_to_load_from_cache(repo, marker, revision=revision), str):
            folder = Path(cached).parent
            names = relevant(path.name for path in folder.iterdir() if path.is_file())
            parts = [match for name in names if (match := re.search(r"-of-(\d+)\.", name))]
            if any(map(is_weights, names)) and (not parts or len(parts) == int(parts[0][1])):
                return HubFiles(repo, folder.name, tuple(local_file(folder / name) for name in names))
    return None


def find(repo: str, revision: str | None) -> HubFiles:
    """Pin a revision to its commit, and download its small files."""
    try:
        return _from_hub(repo, revision)
    except errors.HFValidationError as error:
        raise InputError(f"there is no folder {repo}, and it is no hub id. Check the path.") from error
    except Exception as error:  # The HTTP client's own errors share no base with the hub's.
        unreachable = (_status(error) or 500) >= 429
        try:
            cached = _from_cache(repo, revision) if unreachable else None
        except errors.HFValidationError:
            cached = None
        if cached is None:
            raise _explain(error, repo, revision) from error
        return cached


def step_branches(repo: str) -> list[str]:
    """A repository's `step_N` branches, in order."""
    try:
        names = [branch.name for branch in hub.HfApi().list_repo_refs(repo).branches]
    except Exception as error:
        hint = " while HF_HUB_OFFLINE is set" if constants.HF_HUB_OFFLINE else ""
        raise InputError(
            f"cannot list the branches of {repo}{hint} ({describe(error)[:120]}). "
            "Check the connection, or name checkpoints with --model ID@REVISION."
        ) from error
    if not (steps := [name for name in names if re.fullmatch(r"step_\d+", name)]):
        raise InputError(f"{repo} has no step_N branches. Name it as a plain model.")
    return sorted(steps, key=lambda name: int(name.removeprefix("step_")))
