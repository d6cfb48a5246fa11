"""Finds a model's files on the Hugging Face hub, or in its cache, without downloading weights."""

import json
import re
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import asdict, dataclass, field
from functools import partial
from pathlib import Path
from typing import TypeVar

import huggingface_hub as hub
from huggingface_hub import constants, errors
from huggingface_hub.file_download import repo_folder_name
from huggingface_hub.hf_api import RepoFile
from huggingface_hub.utils import parse_ratelimit_headers  # type: ignore[attr-defined]

from selfcorrect.common.errors import InputError, ModelError, describe
from selfcorrect.common.formatting import duration
from selfcorrect.common.timeouts import Timeouts
from selfcorrect.models.chat.templates import NAMED_TEMPLATES, PROCESSOR_FILES
from selfcorrect.models.contents import (
    ADAPTER_CONFIG,
    GENERATION_CONFIG,
    File,
    Files,
    fingerprinted_names,
    is_adapter,
    is_weights,
    local_file,
    names_in,
    recall,
    remember,
)
from selfcorrect.models.weights.files import weight_sets

TIMEOUT_SECONDS = 30
_FIRST_WAIT_SECONDS = 1
_CONFIGS = (ADAPTER_CONFIG, "config.json")
T = TypeVar("T")


class RateLimited(InputError):
    """The hub has answered with HTTP 429. `seconds` is the wait that it asked for, if any."""

    def __init__(self, seconds: int | None) -> None:
        super().__init__(
            f"the hub is limiting this machine's requests (HTTP 429){f' for {duration(seconds)}' if seconds else ''}. "
            "Try again later, set HF_TOKEN for a higher limit, or set HF_HUB_OFFLINE=1 to use only the cache."
        )
        self.seconds = seconds

    def __reduce__(self) -> tuple[type, tuple[int | None]]:
        return RateLimited, (self.seconds,)


def raise_if_rate_limited(error: BaseException | None) -> None:
    """Raise `RateLimited` if an HTTP 429 caused this error. The hub's client reports some of those as missing files."""
    while error is not None:
        if isinstance(error, errors.HfHubHTTPError) and _status(error) == 429:
            if (after := error.response.headers.get("retry-after", "")).isdecimal():
                raise RateLimited(int(after)) from error
            limit = parse_ratelimit_headers(error.response.headers)
            raise RateLimited(limit.reset_in_seconds if limit else None) from error
        error = error.__cause__


def retry_when_rate_limited(call: Callable[[], T], timeouts: Timeouts) -> T:
    """Call the hub, and retry after a rate limit until the timeout. Wait as long as it asks, or with backoff."""
    waited = 0.0
    while True:
        try:
            return call()
        except RateLimited as limit:
            seconds = max(_FIRST_WAIT_SECONDS, waited if limit.seconds is None else limit.seconds)
            if (waited := waited + seconds) > timeouts.seconds:
                raise
            timeouts.notify(f"The hub is limiting requests (HTTP 429). Waiting {duration(seconds)}.")
            time.sleep(seconds)


@dataclass(frozen=True)
class HubFiles(Files):
    """A model's files at one commit of a hub repository."""

    repo: str
    commit: str
    unused: tuple[str, ...] = ()  # Weights that no index lists, which are never fetched.
    # Whether the listing is from the cache, because the hub could not be reached.
    is_from_cache: bool = field(default=False, compare=False)

    def missing(self) -> list[File]:
        """Return the files that this machine's cache lacks."""
        return [
            file
            for file in self.files
            if file.name not in self.unused
            and not isinstance(hub.try_to_load_from_cache(self.repo, file.name, revision=self.commit), str)
        ]

    def path_of(self, name: str) -> Path:
        return self.folder() / name

    def fetch(self, files: list[File], token: str | None = None) -> None:
        # A model that is trained from this one takes over its generation_config.json.
        names = [*(file.name for file in files), GENERATION_CONFIG]
        try:
            hub.snapshot_download(self.repo, revision=self.commit, allow_patterns=names, token=token)
        except Exception as error:  # The HTTP client's errors and the hub's have no common base class.
            raise_if_rate_limited(error)
            raise

    def folder(self) -> Path:
        """Return the folder of this machine's cache that the files are downloaded to."""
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
        f"{name} is neither a folder nor whole in the cache, and the hub cannot be reached ({describe(error, 120)}). "
        "Check its spelling, the connection and HF_HUB_OFFLINE."
    )


def _unused(names: list[str], fingerprinted: list[str], path_of: Callable[[str], Path]) -> tuple[str, ...]:
    """Return the weight files that need no download. A single file and indexed parts are both kept, to be compared."""
    with suppress(ModelError):  # The error is reported later, when the weights are inspected.
        if not is_adapter(names) and (sets := weight_sets(names, path_of)):
            return tuple(name for name in fingerprinted if is_weights(name) and not any(name in each for each in sets))
    return ()


def _commit(repo: str, revision: str | None) -> str:
    """Return the commit that transformers would load, which is that of the config. A mirror may list an older one."""
    described = hub.HfApi().model_info(repo, revision=revision, timeout=TIMEOUT_SECONDS)
    names = {file.rfilename for file in described.siblings or ()}
    commit = described.sha
    if config := next((name for name in _CONFIGS if name in names), None):
        address = hub.hf_hub_url(repo, config, revision=revision)
        commit = hub.get_hf_file_metadata(address, timeout=TIMEOUT_SECONDS).commit_hash
    assert commit is not None
    return commit


def _from_hub(repo: str, revision: str | None) -> HubFiles:
    commit = _commit(repo, revision)
    tree = hub.HfApi().list_repo_tree(repo, revision=commit, recursive=True)
    listed = {entry.path: entry for entry in tree if isinstance(entry, RepoFile)}

    def download(name: str) -> Path:
        return Path(hub.hf_hub_download(repo, name, revision=commit))

    files, fingerprinted = [], fingerprinted_names(listed, download)
    for entry in map(listed.__getitem__, fingerprinted):
        if is_weights(entry.path) and entry.lfs:
            files.append(File(entry.path, entry.size, entry.lfs.sha256))
        else:
            if entry.path.endswith("config.json"):
                # Downloading by the revision's name makes the cache record its commit, which offline runs need.
                hub.hf_hub_download(repo, entry.path, revision=revision)
            files.append(local_file(download(entry.path)))
    for name in listed:
        if name in (*PROCESSOR_FILES, GENERATION_CONFIG) or name.startswith(f"{NAMED_TEMPLATES}/"):
            download(name)
    found = HubFiles(tuple(files), tuple(listed), repo, commit, _unused(list(listed), fingerprinted, download))
    remember("listings", (repo, commit), json.dumps(asdict(found)))
    return found


def _from_cache(repo: str, revision: str | None) -> HubFiles | None:
    """Return the files as the hub last listed them, since a sweep may have removed weights whose answers are stored."""
    markers = (hub.try_to_load_from_cache(repo, name, revision=revision) for name in _CONFIGS)
    if not (folder := next((Path(each).parent for each in markers if isinstance(each, str)), None)):
        return None
    cached = partial(HubFiles, repo=repo, commit=folder.name, is_from_cache=True)
    if listing := json.loads(recall("listings", (repo, folder.name)) or "{}"):
        if GENERATION_CONFIG in listing["names"] and not (folder / GENERATION_CONFIG).exists():
            return None
        files = tuple(File(**each) for each in listing["files"])
        found = cached(files, tuple(listing["names"]), unused=tuple(listing["unused"]))
        if all(is_weights(file.name) for file in found.missing()):
            return found
    names = names_in(folder)
    with suppress(ModelError):
        if is_adapter(names) or weight_sets(names, folder.joinpath):
            return cached(
                tuple(local_file(folder / name) for name in fingerprinted_names(names, folder.joinpath)), names
            )
    return None


def find(repo: str, revision: str | None) -> HubFiles:
    """Pin a revision to its commit, and download its small files."""
    try:
        return _from_hub(repo, revision)
    except errors.HFValidationError as error:
        raise InputError(f"there is no folder {repo}, and it is no hub id. Check the path.") from error
    except Exception as error:  # The HTTP client's errors and the hub's have no common base class.
        raise_if_rate_limited(error)
        unreachable = (_status(error) or 500) >= 500
        try:
            cached = _from_cache(repo, revision) if unreachable else None
        except errors.HFValidationError:
            cached = None
        if cached is None:
            raise _explain(error, repo, revision) from error
        return cached


def _steps_among(names: list[str]) -> list[str]:
    steps = [name for name in names if re.fullmatch(r"step_\d+", name)]
    return sorted(steps, key=lambda name: int(name.removeprefix("step_")))


def _cached_branches(repo: str) -> list[str]:
    refs = Path(constants.HF_HUB_CACHE, repo_folder_name(repo_id=repo, repo_type="model"), "refs")
    return [path.name for path in refs.glob("*")]


def step_branches(repo: str) -> list[str]:
    """Return a repository's `step_N` branches in order. If the hub cannot be reached, return those in the cache."""
    try:
        names = [branch.name for branch in hub.HfApi().list_repo_refs(repo).branches]
    except Exception as error:
        raise_if_rate_limited(error)
        unreachable = (_status(error) or 500) >= 500 and not isinstance(error, errors.HFValidationError)
        if unreachable and (steps := _steps_among(_cached_branches(repo))):
            return steps
        hint = " while HF_HUB_OFFLINE is set" if constants.HF_HUB_OFFLINE else ""
        raise InputError(
            f"cannot list the branches of {repo}{hint} ({describe(error, 120)}), and the cache has none. "
            "Check the connection, or name checkpoints with --model ID@REVISION."
        ) from error
    if not (steps := _steps_among(names)):
        raise InputError(f"{repo} has no step_N branches. Name it as a plain model.")
    return steps
