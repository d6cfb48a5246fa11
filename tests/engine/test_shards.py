import pickle
import re

import psutil
import pytest
from hypothesis import given
from hypothesis import strategies as st

from selfcorrect.common.requests import recheck
from selfcorrect.engine.builtin.loading import load_engine
from selfcorrect.models.weights.architectures import MULTIMODAL, SPLIT_HYBRIDS, TREE_ARCHITECTURES
from selfcorrect.models.weights.shards import Shard
from tests.support.harness import ROOT
from tests.support.tiny import (
    MULTIMODAL_PARTS,
    answers,
    assert_same_answers,
    mixed_requests,
    save_adapter,
    save_model,
    think,
)

# A text model that a multimodal checkpoint holds is tried inside it.
SPLIT = sorted(
    (TREE_ARCHITECTURES | SPLIT_HYBRIDS | MULTIMODAL | {"granitemoehybrid"})
    - {text for text, _ in MULTIMODAL_PARTS.values()}
)


@given(st.integers(1, 130), st.data())
def test_every_layer_is_held_once_and_the_split_is_even(layers, data):
    count = data.draw(st.integers(1, layers))
    parts = [Shard(rank, count).layers(layers) for rank in range(count)]
    assert [layer for part in parts for layer in part] == list(range(layers))
    assert len(parts[0]) - 1 <= len(parts[-1]) == min(map(len, parts)) > 0


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize(("count", "architectures"), [(2, SPLIT), (3, ["gemma2", "qwen3_5", "gpt2", "gemma4"])])
def test_sharded_equals_whole_and_each_shard_holds_only_its_part(count, architectures, shell, tmp_path, llama):
    # Three key heads, which 2 does not divide, and reasoning that stops at different times.
    cases = [(save_model(tmp_path / each, each, eos_token_id=list(range(30))), None) for each in architectures]
    adapters = [
        {},
        {"target_modules": ["v_proj", "lm_head", "embed_tokens"]},
        {"layers_to_transform": [0]},
        {"modules_to_save": ["lm_head"]},
    ]
    cases += [(llama, save_adapter(tmp_path / str(n), llama, **options)) for n, options in enumerate(adapters)]
    cases = [(*case, {"dtype": "float32"}) for case in cases]
    cases.append((llama, None, {"dtype": "bfloat16"}))
    requests = [*mixed_requests(), *(think(f"Who is {number}?") for number in range(6))]
    rechecks = [recheck("Who is it? It is", (" yes", " no"))]
    (tmp_path / "cases").write_bytes(pickle.dumps((cases, requests, rechecks)))
    loopback = next(name for name, each in psutil.net_if_addrs().items() if "127.0.0.1" in {a.address for a in each})
    command = "-m", "tests.engine.shard_process", tmp_path
    ranks = [shell.fork(*command, rank, count, cwd=ROOT, GLOO_SOCKET_IFNAME=loopback) for rank in range(count)]
    wholes = [
        answers(load_engine(weights, adapter=adapter, dtype="float32"), requests) for weights, adapter, _ in cases[:-1]
    ]
    wholes.append(answers(load_engine(llama, dtype="float32"), rechecks))
    for rank, process in enumerate(ranks):
        process.finish()
        *results, (switches, without_decode_loop) = pickle.loads((tmp_path / f"results{rank}").read_bytes())
        assert (switches["tree"], switches["decode"][:23]) == ("on", "switched off: it failed")
        assert_same_answers(without_decode_loop, wholes[0])
        for whole, (held, together, in_small_passes, notices) in zip(wholes, results, strict=True):
            assert notices == []
            assert_same_answers(together, whole)
            assert_same_answers(in_small_passes, whole)
            layers = {int(match[1]) for name in held if (match := re.search(r"\.(\d+)\.", name))}
            assert layers == set(Shard(rank, count).layers(4))
            if 0 < rank < count - 1 and not any("per_layer" in name for name in held):
                assert not [name for name in held if re.search("embed_tokens|wte|lm_head", name)]
