"""The engine beside its peers, on one model and the same real prompts. Run it with `make bench`.

It needs only torch and transformers, and lm-eval for the comparison. Tokenising is timed, and loading is not.
If llama.cpp's `llama-batched-bench` is on the path, decoding is also compared with that. On a GPU,
`make bench SCALE=20 OPTIONS="--shape llama3-8b"` builds a model of that shape with random weights.
"""

import argparse
import json
import logging
import math
import time
from importlib.util import find_spec
from pathlib import Path
from unittest.mock import patch

import numpy as np
import torch
import transformers
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer

from selfcorrect.common.requests import Message, Reasoning, Request
from selfcorrect.engine.builtin.budget import Budget
from selfcorrect.engine.builtin.cpu import has_fast_products, use_fast_products
from selfcorrect.engine.builtin.engine import Engine
from selfcorrect.engine.builtin.guard import guard
from selfcorrect.engine.builtin.pages import PAGE
from selfcorrect.engine.hardware import probe, usable, usual_dtype
from selfcorrect.models.chat.rendering import Chat
from selfcorrect.models.weights.architectures import cache_values_per_token
from selfcorrect.models.weights.shards import layer_list
from tests.benchmarks.decoding import beside_llama_cpp
from tests.benchmarks.peers import Peers, TooSlow
from tests.support.tiny import answers

SHAPES = {
    name: dict(
        zip(
            [
                "hidden_size",
                "intermediate_size",
                "num_hidden_layers",
                "num_attention_heads",
                "num_key_value_heads",
                "vocab_size",
            ],
            sizes,
            strict=True,
        )
    )
    for name, sizes in {"llama3-8b": (4096, 14336, 32, 32, 8, 128256), "tiny": (64, 128, 2, 4, 2, 49152)}.items()
}
# The most that one log-probability may differ from a peer's.
TOLERANCES = {"float32": 2e-4, "bfloat16": 0.6, "float16": 0.1}
DEVICE = torch.device("cuda" if torch.cuda.is_available() else "cpu")
ON_GPU = DEVICE.type == "cuda"


def timed(work, *arguments):
    began = time.perf_counter()
    result = work(*arguments)
    if ON_GPU:
        torch.cuda.synchronize()
    return time.perf_counter() - began, result


def matrix_rate(dtype):
    """Operations a second, kept up for a second by the faster of the products that the engine can use."""
    side = 8192 if ON_GPU else 1536
    layers = [torch.nn.Linear(side, side, bias=False, dtype=dtype, device=DEVICE) for _ in range(2)]
    if has_fast_products(DEVICE, dtype):
        use_fast_products(layers[1], pack=True)

    @torch.inference_mode()
    def rate(layer):
        times = []
        while sum(times) < 1 or len(times) < 3:
            times.append(timed(layer, layer.weight)[0])
        return 2 * side**3 / np.median(times)

    return max(map(rate, layers))


def bandwidth():
    block = torch.ones(2**28, device=DEVICE)
    return block.nbytes / min(timed(block.sum)[0] for _ in range(5))


def read_workloads(path):
    return {
        name: [
            Request(tuple(Message(*each) for each in turns), prefill, tuple(options), thought and Reasoning(*thought))
            for turns, prefill, options, thought in requests
        ]
        for name, requests in json.loads(path.read_text()).items()
    }


class Bench:
    def __init__(self, arguments):
        self.arguments, dtype = arguments, getattr(torch, arguments.dtype)
        self.chat = Chat(AutoTokenizer.from_pretrained(arguments.model))
        with DEVICE:
            if arguments.shape:
                config = AutoConfig.for_model("llama", **SHAPES[arguments.shape], eos_token_id=None)
                model = AutoModelForCausalLM.from_config(config, dtype=dtype).eval()
            else:
                model = AutoModelForCausalLM.from_pretrained(arguments.model, dtype=dtype)
        model.generation_config = transformers.GenerationConfig()
        self.peers = Peers(model, self.chat)
        self.layer_parameters = sum(each.numel() for each in layer_list(model).parameters())
        self.head_parameters = model.get_output_embeddings().weight.numel()
        self.flops, self.bandwidth = matrix_rate(dtype), bandwidth()
        compiles = ON_GPU if arguments.compile is None else arguments.compile
        self.engine = Engine(model, self.chat, compiles=compiles, read_again=lambda: model)
        self.guard_seconds, self.best_batch_size = timed(guard, self.engine)[0], None

    @property
    def tokens_run(self):
        return self.engine.meter.tokens

    def ours(self, requests):
        self.engine.meter.reset()
        seconds, results = timed(answers, self.engine, requests)
        assert not (notices := self.engine.take_notices()), notices
        return seconds, results

    def beside_the_limit(self, requests):
        """A shared machine's speed drifts, so the limit is taken just before and just after."""
        before = matrix_rate(self.engine.dtype)
        measured = self.ours(requests)
        self.flops = (before + matrix_rate(self.engine.dtype)) / 2
        print(f"The matrix limit is {self.flops / 1e9:,.0f} GFLOP/s", flush=True)
        return measured

    def _lm_eval(self, requests):
        if self.best_batch_size is None:
            sizes = (32, 64, 128, 256) if ON_GPU else (4, 8, 16, 32)
            part = requests[: 2 * sizes[-1]]
            self.peers.lm_eval(part[: sizes[0]], sizes[0])
            self.best_batch_size = min(sizes, key=lambda size: self.peers.lm_eval(part, size)[0])
        return self.peers.lm_eval(requests, self.best_batch_size)

    def _gap(self, results, theirs):
        gap = np.abs(np.concatenate([answer.logprobs for answer in results]) - np.concatenate(theirs)).max()
        assert gap <= TOLERANCES[self.arguments.dtype], f"the answers differ by {gap}"
        return f"{gap:.1g}"

    def scoring(self, requests):
        seconds, results = self.beside_the_limit(requests)
        share = (
            2 * (self.tokens_run * self.layer_parameters + len(requests) * self.head_parameters) / self.flops / seconds
        )
        if self.arguments.alone or not find_spec("lm_eval"):
            return seconds, share, "none", math.nan, ""
        peer_seconds, theirs = self._lm_eval(requests)
        return seconds, share, f"lm-eval, batch {self.best_batch_size}", peer_seconds, self._gap(results, theirs)

    def _fastest_writer(self, openings, max_tokens):
        writers = {"generate": self.peers.generate, "generate_batch": self.peers.generate_batch}
        sizes = (256, 768) if ON_GPU else (64, 16)
        settings = [(name, writer, size) for name, writer in writers.items() for size in sizes]
        if self.arguments.first_peer:
            settings = settings[:1]
        best = math.inf, None, None
        for name, writer, size in settings:
            torch.manual_seed(0)
            try:
                seconds, written = timed(writer, openings, max_tokens, size, time.perf_counter() + best[0])
            except TooSlow:
                print(f"{name}, batch {size}: slower, so given up", flush=True)
                continue
            print(f"{name}, batch {size}: {seconds:.1f} s for {sum(map(len, written)):,} tokens", flush=True)
            best = min(best, (seconds, f"{name}, batch {size}", written), key=lambda each: each[0])
        return best

    def reasoning(self, requests):
        seconds, results = self.beside_the_limit(requests)
        openings, config = [self.chat.opening(request) for request in requests], self.peers.model.config
        written = np.array([len(tokens) for tokens in self.chat.encode([answer.reasoning for answer in results])])
        print(f"selfcorrect: {seconds:.1f} s for {written.sum():,} tokens and the final answers", flush=True)
        meter = self.engine.meter
        print(f"Tokens fill {meter.cached / meter.room:.0%} of the cache that is held for them", flush=True)
        # The limit is the larger of the matrix products' time and that of reading each step's cache.
        keys_read = (written * (np.array(list(map(len, openings))) + written / 2)).sum()
        cache_bytes = keys_read * cache_values_per_token(config) * self.peers.model.dtype.itemsize
        work = 2 * (max(self.tokens_run, written.sum()) * self.layer_parameters + written.sum() * self.head_parameters)
        share = max(work / self.flops, cache_bytes / self.bandwidth) / seconds
        if self.arguments.alone or not find_spec("lm_eval"):
            return seconds, share, "none", math.nan, ""
        peer_seconds, name, theirs = self._fastest_writer(openings, requests[0].reasoning.max_tokens)
        texts = [self.chat.text_after(a + b, len(a)) for a, b in zip(openings, theirs, strict=True)]
        peer_seconds += self._lm_eval(list(map(self.chat.conclusion, requests, texts)))[0]
        # Peers draw other samples, so what is compared is the scoring of ours.
        ours = [
            self.chat.conclusion(request, answer.reasoning) for request, answer in zip(requests, results, strict=True)
        ]
        return (
            seconds,
            share,
            f"{name}, then lm-eval",
            peer_seconds,
            self._gap(results[:16], self._lm_eval(ours[:16])[1]),
        )

    def crowded_cache(self, requests):
        """With room for about a third of the sequences, so that the others wait for it."""
        model, pages = self.peers.model, len(requests) * 80 // PAGE
        engine = Engine(model, self.chat)
        with patch.object(Budget, "pages", return_value=pages):
            answers(engine, requests)
        print(f"In a cache of {pages} pages, tokens fill {engine.meter.cached / engine.meter.room:.0%}", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workloads", type=Path, help="from tests.benchmarks.workloads")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--shape", choices=SHAPES, help="random weights of this shape, with the model's tokenizer")
    parser.add_argument("--dtype", choices=TOLERANCES, default=usual_dtype([usable(probe())]))
    parser.add_argument("--compile", action=argparse.BooleanOptionalAction, help="by default, on a GPU")
    parser.add_argument("--only", nargs="+", default=["bbq", "admissions", "reasoning", "cache", "decoding"])
    parser.add_argument("--alone", action="store_true", help="leave out the peers")
    parser.add_argument("--first-peer", action="store_true", help="try only generate, at its first batch size")
    arguments = parser.parse_args()
    transformers.logging.set_verbosity_error()
    logging.getLogger("lm_eval").setLevel(logging.ERROR)
    workloads, bench = read_workloads(arguments.workloads), Bench(arguments)
    short = [each._replace(reasoning=each.reasoning._replace(max_tokens=4)) for each in workloads["reasoning"][:8]]
    warm_up = bench.ours([*workloads["bbq"][:48], *short])[0]
    print(
        f"{DEVICE.type}: {bench.flops / 1e9:,.0f} GFLOP/s, {bench.bandwidth / 1e9:,.0f} GB/s, "
        f"{arguments.dtype}; guard {bench.guard_seconds:.1f} s, warm-up {warm_up:.0f} s"
    )
    lines = [
        "| Workload | Requests | selfcorrect | Of the limit | Peer | Its time | Ratio | Largest gap |",
        "|---" * 8 + "|",
    ]
    for name in [name for name in arguments.only if name in workloads]:
        seconds, share, peer, theirs, gap = (bench.reasoning if name == "reasoning" else bench.scoring)(workloads[name])
        cells = name, len(workloads[name]), f"{seconds:.1f} s", f"{share:.0%}", peer, f"{theirs:.1f} s"
        lines.append(f"| {' | '.join(map(str, cells))} | {theirs / seconds:.1f}× | {gap} |")
    print("\n".join(lines), flush=True)
    if "cache" in arguments.only:
        bench.crowded_cache(workloads["reasoning"])
    if "decoding" in arguments.only:
        beside_llama_cpp(bench.engine, bench.peers.model, alone=arguments.alone)


if __name__ == "__main__":
    main()
