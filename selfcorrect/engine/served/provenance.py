"""Which model and build a server really uses, whatever name it was asked for."""

import json
import re
from collections.abc import Sequence
from dataclasses import dataclass
from urllib.parse import urljoin, urlsplit

from selfcorrect.common.errors import ModelError
from selfcorrect.engine.served.completion import Completion
from selfcorrect.engine.served.connection import CallError, Connection
from selfcorrect.models.spec import ServedModel

REPLIES_COMPARED, _LISTINGS_COMPARED = 8, 4
# The fields of /models that describe the weights. Others, such as `created`, change when a server restarts.
_ABOUT_WEIGHTS = "root", "parent", "digest", "sha", "quantization", "n_params", "size", "n_vocab", "n_embd"
# These two servers list only a model's alias, and name its file on another page.
_PAGE_WITH_PATH = {"llamacpp": "props", "sglang": "get_model_info"}
_SNAPSHOT = re.compile(r"-(?:20\d\d-?\d\d-?\d\d|[01]\d[0-3]\d)(?!\w)")
_OPENAI_HOSTS = ".openai.com", ".openai.azure.com"


def describe_weights(connection: Connection, spec: ServedModel) -> str:
    """Return what the server's list of models says about this one's weights, or "" if it says nothing."""
    page = connection.page("/models")
    listed = page.get("data") if isinstance(page, dict) else None
    entries = [each for each in listed if isinstance(each, dict)] if isinstance(listed, list) else []
    # A server with one model may answer to any name.
    entry = next((each for each in entries if each.get("id") == spec.id), entries[0] if len(entries) == 1 else {})
    fields = entry | (entry["meta"] if isinstance(entry.get("meta"), dict) else {})
    facts = {name: fields[name] for name in _ABOUT_WEIGHTS if fields.get(name)}
    if entry.get("id", spec.id) != spec.id:
        facts["id"] = entry["id"]
    if name := _PAGE_WITH_PATH.get(str(entry.get("owned_by"))):
        about = connection.page(urljoin(spec.url.rstrip("/"), name))
        if isinstance(about, dict) and about.get("model_path"):
            facts["path"] = about["model_path"]
    return json.dumps(facts, sort_keys=True) if facts else ""


@dataclass(frozen=True)
class Provenance:
    """The model, build and weights that a server reports."""

    model: str | None = None
    build: str | None = None  # The replies' `system_fingerprint`.
    takes_any_build: bool = False
    weights: str = ""

    @classmethod
    def of(cls, replies: Sequence[Completion], connection: Connection, spec: ServedModel) -> "Provenance":
        try:
            listings = {describe_weights(connection, spec)}
        except CallError:
            listings = {""}
        if any(listings):
            listings |= {describe_weights(connection, spec) for _ in range(_LISTINGS_COMPARED - 1)}
        for seen in ({each.model or "" for each in replies}, listings):
            if len(seen) > 1:
                both = connection.quote(" and ".join(sorted(seen)))
                raise ModelError(f"several models answer to that name: {both}. Give the address of one of them")
        model, builds = replies[0].model, {each.system_fingerprint or "" for each in replies}
        # OpenAI serves a dated snapshot from several builds at once. A value that never repeats identifies no build.
        is_openai = (urlsplit(spec.url).hostname or "").endswith(_OPENAI_HOSTS)
        if is_openai or len(builds) == len(replies) or (len(builds) > 1 and _SNAPSHOT.search(model or "")):
            return cls(model or None, None, True, listings.pop())
        return cls(model or None, min(builds) or None, False, listings.pop())

    def gave(self, reply: Completion) -> bool:
        """Return whether a reply came from this model and build."""
        same_build = self.takes_any_build or (reply.system_fingerprint or None) == self.build
        return (reply.model or None) == self.model and same_build


def label(model: str | None, build: str | None) -> str:
    return (model or "an unnamed model") + (f", build {build}" if build else "")
