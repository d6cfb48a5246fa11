"""Downloads weights to one node, and keeps what the sweep downloaded there within a disk budget."""

import errno
import re
import shutil
import time
from collections.abc import Sequence
from functools import partial
from pathlib import Path

import huggingface_hub as hub
from huggingface_hub import constants

from selfcorrect.common.errors import describe
from selfcorrect.common.timeouts import DEFAULT_TIMEOUTS
from selfcorrect.models.contents import is_weights
from selfcorrect.models.hub import HubFiles, RateLimited, retry_when_rate_limited
from selfcorrect.runtime.ledger import Entries, Ledger, Revision, bytes_in

_ATTEMPTS = 3
_PAUSE_SECONDS = 2.0
_DEFAULT_SHARE_OF_FREE_DISK = 0.5
# The hub's Rust downloader reports a full disk or quota only in its message.
_NO_ROOM = re.compile(r"no space left|dis[kc] quota exceeded", re.IGNORECASE)


def _is_out_of_room(error: Exception) -> bool:
    return getattr(error, "errno", None) in (errno.ENOSPC, errno.EDQUOT) or bool(_NO_ROOM.search(str(error)))


def _remove(revision: Revision, names: set[str]) -> None:
    cache = hub.scan_cache_dir(constants.HF_HUB_CACHE)
    snapshots = [each for repo in cache.repos if repo.repo_id == revision[0] for each in repo.revisions]
    files = [file for each in snapshots if each.commit_hash == revision[1] for file in each.files]
    # This leaves a blob in place if any other revision links to it.
    cache.delete_files(*(file for file in files if file.file_name in names)).execute()


class WeightDownloader:
    """Downloads and removes weights on one node. It only removes files that it downloaded itself.

    Those files are recorded in a ledger on disk, so that a sweep that was killed still knows its own downloads. A
    download counts as in use until it is released, or until this object is gone.
    """

    def __init__(self, sweep: str, budget_bytes: float | None, token: str | None) -> None:
        Path(constants.HF_HUB_CACHE).mkdir(parents=True, exist_ok=True)
        self._ledger, self._token = Ledger(sweep), token
        free = shutil.disk_usage(constants.HF_HUB_CACHE).free + bytes_in(self._ledger.read())
        self._budget = free * _DEFAULT_SHARE_OF_FREE_DISK if budget_bytes is None else budget_bytes

    def _trim(self, entries: Entries, limit: float) -> None:
        before = len(entries)
        for revision in list(entries):
            if bytes_in(entries) > limit and not self._ledger.is_in_use(revision):
                _remove(revision, set(entries.pop(revision)))
        if len(entries) < before:
            self._ledger.write(entries)

    def _claim(self, download: HubFiles, ahead: bool) -> bool:
        """Mark a download as in use, and record its missing weights in the ledger.

        Return whether to download it now.
        """
        revision = download.repo, download.commit
        with self._ledger.locked() as entries:
            self._ledger.mark(revision)
            weights = {file.name: file.num_bytes for file in download.missing() if is_weights(file.name)}
            added = sum(size for name, size in weights.items() if name not in entries.get(revision, {}))
            self._trim(entries, self._budget - added)
            if ahead and bytes_in(entries) + added > self._budget:
                return False
            if weights:
                self._ledger.write(entries | {revision: entries.get(revision, {}) | weights})
        return True

    def _make_room(self) -> None:
        with self._ledger.locked() as entries:
            # A quota does not show in the disk's free space. Filling it again could stop the writing of results.
            self._budget = min(self._budget, bytes_in(entries) * _DEFAULT_SHARE_OF_FREE_DISK)
            self._trim(entries, 0)

    def fetch(self, downloads: Sequence[HubFiles], ahead: bool = False) -> None:
        """Download the missing files. With `ahead`, they are a prefetch, which stops when the disk budget is full."""
        for download in downloads:
            if not self._fetch_one(download, ahead):
                return

    def _fetch_one(self, download: HubFiles, ahead: bool, attempt: int = 1) -> bool:
        try:
            if not self._claim(download, ahead):  # On a full disk, even this fails.
                return False
            if missing := download.missing():
                retry_when_rate_limited(partial(download.fetch, missing, self._token), DEFAULT_TIMEOUTS)
            if lacking := download.missing():
                raise FileNotFoundError(f"{lacking[0].name} did not arrive")
            return True
        except Exception as error:
            if attempt == _ATTEMPTS or isinstance(error, RateLimited):
                raise RuntimeError(f"cannot download {download.repo} ({describe(error, 250)})") from None
            if _is_out_of_room(error):
                self._make_room()
        time.sleep(_PAUSE_SECONDS * attempt)
        return self._fetch_one(download, ahead, attempt + 1)

    def release(self, downloads: Sequence[HubFiles]) -> None:
        with self._ledger.locked() as entries:
            self._ledger.unmark((download.repo, download.commit) for download in downloads)
            self._trim(entries, self._budget)

    def hand_over(self) -> None:
        """End the sweep's downloads.

        The files within the budget stay in the user's cache, and no later run removes them.
        """
        with self._ledger.locked() as entries:
            self._ledger.unmark_all()
            self._trim(entries, self._budget)
            if bytes_in(entries) <= self._budget:  # Otherwise another node still uses some, and removes them later.
                self._ledger.write({})
