"""Reads the headers of a hub model's weights, without downloading the rest."""

import json
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import partial

import huggingface_hub as hub
from huggingface_hub.utils import build_hf_headers  # type: ignore[attr-defined]

from selfcorrect.common.errors import ModelError, describe
from selfcorrect.models.contents import File, remembered
from selfcorrect.models.hub import TIMEOUT_SECONDS, HubFiles, raise_if_rate_limited

_SAMPLE_BYTES = 2**16
_FILES_AT_ONCE = 8


def _ask(method: str, url: str, **headers: str) -> tuple[bytes, str | None]:
    response = hub.get_session().request(
        method, url, headers=build_hf_headers() | headers, timeout=TIMEOUT_SECONDS, follow_redirects=True
    )
    hub.hf_raise_for_status(response)
    return response.content, response.headers.get("accept-ranges")


@dataclass(frozen=True)
class RemoteTensor:
    name: str
    shape: tuple[int, ...]
    dtype: str
    url: str
    span: range  # The tensor's bytes within its file.

    def first_bytes(self) -> bytes:
        def download() -> str:
            part = self.span[:_SAMPLE_BYTES]
            try:
                return _ask("GET", self.url, range=f"bytes={part[0]}-{part[-1]}")[0].hex()
            except Exception as error:  # The HTTP client's errors and the hub's have no common base class.
                raise_if_rate_limited(error)
                raise ModelError(f"cannot read {self.url} ({describe(error, 120)}). Run the command again") from error

        return bytes.fromhex(remembered("samples", (self.url, self.name), download))


def _tensors(location: HubFiles, file: File) -> list[RemoteTensor]:
    url = hub.hf_hub_url(location.repo, file.name, revision=location.commit)

    def download() -> str:
        if _ask("HEAD", url)[1] != "bytes":
            raise ConnectionError("this mirror would send the whole file")
        header = hub.HfApi().parse_safetensors_file_metadata(location.repo, file.name, revision=location.commit)
        return json.dumps({name: (each.shape, each.dtype, *each.data_offsets) for name, each in header.tensors.items()})

    entries = json.loads(remembered("headers", (file.hash,), download))
    values_at = file.num_bytes - max(end for *_, end in entries.values())
    return [
        RemoteTensor(name, tuple(shape), dtype, url, range(values_at + start, values_at + end))
        for name, (shape, dtype, start, end) in entries.items()
    ]


def tensors_in(location: HubFiles, names: list[str]) -> list[RemoteTensor] | None:
    """Return the tensors in these files, or None if their headers cannot be read. Problems then show at loading."""
    if not all(name.endswith(".safetensors") for name in names):
        return None
    files = [file for file in location.files if file.name in names]
    try:
        with ThreadPoolExecutor(_FILES_AT_ONCE) as threads:
            return [tensor for each in threads.map(partial(_tensors, location), files) for tensor in each]
    except Exception as error:  # The HTTP client's errors and the hub's have no common base class.
        raise_if_rate_limited(error)
        return None
