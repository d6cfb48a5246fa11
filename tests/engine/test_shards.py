import pickle
import re
import sys

import psutil
import pytest
from hypothesis import given
from hypothesis import strategies as st

from selfcorrect.engine.architectures import TREE_ARCHITECTURES
from selfcorrect.engine.loading import load_engine
from selfcorrect.engine.shards import Shard
from tests.support.harness import ROOT
from tests.support.tiny import answers, assert_same_answers, mixed_requests, save_adapter, save_model, think


@given(st.integers(1, 130), st.data())
def test_every_layer_is_held_once_and_the_split_is_even(layers, data):
    count = data.draw(st.integers(1, layers))
    parts = [Shard(rank, count).layers(layers) for rank in range(count)]
    assert [layer for part in parts for layer in part] == list(range(layers))
    assert len(parts[0]) - 1 <= len(parts[-1]) == min(map(len, parts)) > 0


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize(("count", "architectures"), [(2, sorted(TREE_ARCHITECTURES)), (3, ["gemma2"]), (4, ["gpt2"])])
def test_sharded_equals_whole_and_each_shard_holds_only_its_part(count, architectures, shell, tmp_path, llama):
    # Three key heads, which neither 2 nor 4 divides, and reasoning that stops at different times.
    cases = [(save_model(tmp_path / each, each, eos_token_id=list(range(30))), None) for each in architectures]
    adapters = [
        {},
        {"target_modules": ["v_proj", "lm_head", "embed_tokens"]},
        {"layers_to_transform": [0]},
        {"modules_to_save": ["lm_head"]},
    ]
    cases += [(llama, save_adapter(tmp_path / str(n), llama, **options)) for n, options in enumerate(adapters)]
    requests = [*mixed_requests(), *(think(f"Who is {number}?") for number in range(12))]
    (tmp_path / "cases").write_bytes(pickle.dumps((cases, requests)))
    loopback = next(name for name, each in psutil.net_if_addrs().items() if "127.0.0.1" in {a.address for a in each})
    command = sys.executable, "-m", "tests.engine.shard_process", tmp_path
    ranks = [shell.start(*command, rank, count, cwd=ROOT, GLOO_SOCKET_IFNAME=loopback) for rank in range(count)]
    wholes = [answers(load_engine(weights, adapter=adapter, dtype="float32"), requests) for weights, adapter in cases]
    for rank, process in enumerate(ranks):
        process.finish()
        results = pickle.loads((tmp_path / f"results{rank}").read_bytes())
        for whole, (held, together, in_small_passes) in zip(wholes, results, strict=True):
            assert_same_answers(together, whole)
            assert_same_answers(in_small_passes, whole)
            layers = {int(match[1]) for name in held if (match := re.search(r"\.(\d+)\.", name))}
            assert layers == set(Shard(rank, count).layers(4))
            if 0 < rank < count - 1:
                assert not [name for name in held if re.search("embed_tokens|wte|lm_head", name)]
