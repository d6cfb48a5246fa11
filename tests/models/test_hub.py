import shutil
from collections import Counter

import httpx2
import pytest
from huggingface_hub import get_session

from selfcorrect import Checkpoints
from selfcorrect.common.errors import InputError, ModelError
from selfcorrect.common.timeouts import Timeouts
from selfcorrect.engine.contract import Device
from selfcorrect.engine.resolve import resolve
from selfcorrect.runtime.downloader import WeightDownloader
from tests.models.measuring import assert_runs_as, found, saved, small
from tests.support.tiny import edit_json


@pytest.fixture(autouse=True)
def _own_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("SELFCORRECT_CACHE", str(tmp_path / "cache"))


def intercept(monkeypatch, reply):
    """`reply` answers a request in the stand-in's place, or gives None."""
    send = type(get_session()).send

    def sending(client, request, **options):
        if (response := reply(request)) is None:
            return send(client, request, **options)
        response.request = request
        return response

    monkeypatch.setattr(type(get_session()), "send", sending)


@pytest.fixture
def limits(hub, monkeypatch):
    """How often the paths with each ending are answered with 429."""
    left = Counter()

    def reply(request):
        if ending := next((ending for ending in +left if request.url.path.endswith(ending)), None):
            left[ending] -= 1
            return httpx2.Response(429, headers={"Retry-After": "180"})
        return None

    intercept(monkeypatch, reply)
    return left


@pytest.fixture
def waits(monkeypatch):
    monkeypatch.setattr("time.sleep", (slept := []).append)
    return slept


@pytest.fixture
def ranges(hub, monkeypatch):
    def reply(request):
        if request.url.path.endswith(".safetensors"):
            content, headers = hub.pages[request.url.path]
            if span := request.headers.get("range"):
                start, end = map(int, span.removeprefix("bytes=").split("-"))
                return httpx2.Response(206, content=content[start : end + 1])
            return httpx2.Response(200, headers=headers | {"Accept-Ranges": "bytes"})
        return None

    intercept(monkeypatch, reply)


def download(model):
    WeightDownloader("s", None, None).fetch(model.source.downloads)


def test_a_rate_limit_is_waited_for_with_a_notice_in_planning_and_downloading(hub, limits, waits, llama):
    hub.publish_model("lab/tiny", llama, "step_5")
    limits.update(["/refs", "/revision/step_5"])
    (model,) = resolve([Checkpoints("lab/tiny")], Timeouts(600, (notices := []).append))
    assert (model.step, waits) == (5, [180, 180])
    assert notices == ["The hub is limiting requests (HTTP 429). Waiting 3 min."] * 2
    limits["model.safetensors"] = 9  # More than the hub's client sits out by itself.
    download(model)
    assert (model.checkpoint.weights.missing(), limits.total()) == ([], 0)


def test_a_rate_limit_that_outlasts_patience_is_named(hub, limits, waits):
    limits["lab/tiny"] = 100
    with pytest.raises(InputError, match=r"limiting this machine's requests \(HTTP 429\) for 3 min"):
        resolve(["lab/tiny"], Timeouts(400, print))
    assert waits == [180, 180]


def test_a_mirror_that_describes_an_older_commit_gives_the_one_whose_files_it_serves(hub, llama):
    served = hub.publish_model("lab/tiny", llama).split("/")[-2]
    described, headers = hub.pages["/api/models/lab/tiny"]
    hub.pages["/api/models/lab/tiny"] = described.replace(served.encode(), b"0" * 40), headers
    (model,) = resolve(["lab/tiny"])
    assert model.checkpoint.weights.commit == served


def test_a_run_is_found_offline_even_where_its_weights_were_removed(hub, ladder, monkeypatch, tmp_path):
    hub.publish_model("lab/tiny", ladder[2], "step_100")
    hub.publish_model("lab/tiny", ladder[1], "step_50")
    online = resolve([Checkpoints("lab/tiny")])
    download(online[0])
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    offline = resolve([Checkpoints("lab/tiny")])
    assert [(each.step, each.size, each.fingerprint("float32")) for each in offline] == [
        (each.step, each.size, each.fingerprint("float32")) for each in online
    ]
    assert "only the steps that the cache knows" in offline[0].notes[0]
    assert "only stored answers" in offline[1].notes[1]
    shutil.rmtree(tmp_path / "cache")  # As when another tool has filled the hub's cache.
    assert found("lab/tiny@step_50").fingerprint("float32") == online[0].fingerprint("float32")


def test_only_the_files_that_an_index_lists_are_fetched(hub, tmp_path):
    folder = saved(tmp_path / "model", max_shard_size="100KB")
    shutil.copy(saved(tmp_path / "old", small(seed=1)) / "model.safetensors", folder / "model-old.safetensors")
    hub.publish_model("lab/tiny", folder)
    download(found("lab/tiny"))
    assert {path.rpartition("/")[2] for path in hub.weights_served()} == {path.name for path in folder.glob("*-of-*")}
    model = assert_runs_as("lab/tiny", small())
    assert "model-old.safetensors" in model.notes[0]
    assert model.fingerprint("float32") == found(folder).fingerprint("float32")


@pytest.fixture
def own_head(hub, tmp_path):
    untied = small(tie_word_embeddings=False)
    edit_json(saved(tmp_path / "model", untied) / "config.json", tie_word_embeddings=True)
    hub.publish_model("lab/tiny", tmp_path / "model")
    return untied.num_parameters()


def test_headers_on_the_hub_give_sizes_and_refusals_before_any_download(hub, ranges, own_head, tmp_path):
    edit_json(saved(tmp_path / "biased", small(mlp_bias=True)) / "config.json", mlp_bias=False)
    hub.publish_model("lab/biased", tmp_path / "biased")
    assert (found("lab/tiny").size, "would go unused" in found("lab/biased").problem) == (own_head, True)
    assert hub.weights_served() == []


def test_a_size_that_a_mirror_hid_is_never_published(own_head):
    download(model := found("lab/tiny"))
    with pytest.raises(ModelError, match="another size than the sweep was planned for"):
        model.source.load("float32", Device(1, 10**9))
    assert found("lab/tiny").size == own_head
