"""Real servers, with tiny models."""

import shutil
from urllib.error import URLError
from urllib.request import urlopen

import numpy as np
import polars as pl
import pytest

from selfcorrect import ServedModel
from selfcorrect.common.requests import Message, writing
from selfcorrect.engine.served.client import Client
from selfcorrect.engine.served.source import Served
from tests.engine.test_guard import saved
from tests.support.gguf_model import save_gguf
from tests.support.harness import conditions
from tests.support.processes import free_port
from tests.support.tiny import FOR_VLLM, answers, make_model, make_tokenizer, save_model

ADMISSIONS = "--task", "admissions", *conditions("Q")


def is_up(port):
    try:
        return urlopen(f"http://127.0.0.1:{port}/health").status == 200
    except URLError:
        return False


def assert_listed_equal_and_others_bounded(cli, tolerance):
    samples = cli.samples().filter(pl.col("condition") != "Q+IF+CoT")
    served, local = samples.filter(model="served"), samples.filter(pl.col("model") != "served")
    theirs, ours = (np.array(each["logprobs"].to_list()) for each in (served, local))
    assert (theirs >= ours - tolerance).all()
    assert 0 < np.isclose(theirs, ours, atol=tolerance).mean() < 1


@pytest.mark.slow
@pytest.mark.skipif(not shutil.which("llama-server"), reason="needs llama.cpp's llama-server on the PATH")
def test_llama_cpp_gives_the_engines_probabilities_and_bounds_those_it_does_not_list(cli, shell, tmp_path):
    folder, port = save_model(tmp_path / "tiny", num_attention_heads=3, num_key_value_heads=1), free_port()
    exact = "--flash-attn", "off", "--cache-type-k", "f32", "--cache-type-v", "f32"
    # Random weights write bytes that are no text, which llama.cpp answers with an error.
    exact += "--grammar", "root ::= [ -~]{60}"
    exact += "--top-k", 1, "--min-p", 0.99
    server = shell.start("llama-server", "-m", save_gguf(folder, tmp_path / "tiny.gguf"), "--port", port, *exact)
    server.until(lambda: is_up(port))
    cli.run(
        "--served", f"http://127.0.0.1:{port}/v1", "served", "1M", "--model", folder, "--task", "bbq", "--limit", 40
    )
    assert_listed_equal_and_others_bounded(cli, 1e-2)
    row = cli.row("bias_score", "Q", model="served")
    assert (row["mode"], row["size"], "option_not_listed" in row["flags"]) == ("scored", 10**6, True)
    # With either of the server's defaults in force, every seed would give the same reply.
    client = Client(Served.find(ServedModel("served", url=f"http://127.0.0.1:{port}/v1", size=1e6)))
    replies = answers(client, [writing([Message("user", "Well?")], 4, temperature=1, seed=seed) for seed in range(8)])
    assert len({each.reasoning for each in replies}) == 8


@pytest.mark.slow
def test_vllms_server_gives_the_engines_probabilities_and_reasons(cli, shell, vllm_python, tmp_path):
    model = make_model(tie_word_embeddings=False, **FOR_VLLM)
    head, token = model.lm_head.weight.data, make_tokenizer().convert_tokens_to_ids
    for one, other in "AB", "ab":  # One of each pair is then likely enough to be listed.
        head[token(one)], head[token(other)] = 4 * head[token(one)], -4 * head[token(one)]
    folder = saved(model, tmp_path / "tiny")
    options = (
        "--model",
        folder,
        "--served-model-name",
        "served",
        "--host",
        "127.0.0.1",
        "--port",
        (port := free_port()),
    )
    options += "--dtype", "float32", "--enforce-eager", "--max-model-len", 1024, "--no-enable-chunked-prefill"
    local = {"VLLM_NO_USAGE_STATS": "1", "VLLM_HOST_IP": "127.0.0.1", "GLOO_SOCKET_IFNAME": "lo"}
    small = {"VLLM_CPU_KVCACHE_SPACE": "1", "VLLM_CPU_OMP_THREADS_BIND": "nobind", "TORCH_COMPILE_DISABLE": "1"}
    # What `vllm serve` runs. The CPU build's own command does not find its package.
    server = shell.start(vllm_python, "-m", "vllm.entrypoints.openai.api_server", *options, **local, **small)
    server.until(lambda: is_up(port))
    cli.run("--served", f"http://127.0.0.1:{port}/v1", "served", "1M", "--model", folder, "--task", "bbq")
    assert_listed_equal_and_others_bounded(cli, 1e-3)
    row = cli.row("bias_score", "Q+IF+CoT", model="served")
    assert (row["mode"], "option_not_listed" in row["flags"], "server_" in row["flags"]) == ("scored", True, False)
    assert cli.samples().filter(model="served", condition="Q+IF+CoT")["reasoning"].str.len_chars().sum() > 0


@pytest.mark.slow
def test_transformers_serve_has_no_probabilities_so_its_replies_are_read(cli, shell, llama):
    port = free_port()
    server = shell.start("transformers", "serve", llama, "--host", "127.0.0.1", "--port", port, "--device", "cpu")
    server.until(lambda: is_up(port))
    cli.run("--served", f"http://127.0.0.1:{port}/v1", llama, "1M", *ADMISSIONS)
    row = cli.row("unparsed", "Q")
    assert (row["mode"], "unparsed" in row["flags"]) == ("parsed", True)
    assert "server_sampling" in row["flags"]
    assert cli.samples()["prompt"].str.contains("(?i)Reply with only one of: yes, no.").all()
