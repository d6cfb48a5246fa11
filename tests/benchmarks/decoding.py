"""Decoding alone, beside llama.cpp's own benchmark of it: sequences of one length, with the prefill left out."""

import json
import shutil
import subprocess
import tempfile
import time
from importlib.util import find_spec
from pathlib import Path

import numpy as np
import torch

from selfcorrect.common.requests import writing
from selfcorrect.engine.builtin.trial import EndlessDraft

SEQUENCES, PROMPT, WRITTEN = 64, 130, 64
PROGRAM = "llama-batched-bench"


class _Sequences:
    """They share no prefix, as in llama.cpp's benchmark. Unlike there, sampling is part of the time."""

    def __init__(self):
        prompts = np.random.default_rng(0).integers(10, 500, (SEQUENCES, PROMPT)).tolist()
        self.all = [
            EndlessDraft(n, writing([], WRITTEN + 1, temperature=1, seed=n), each) for n, each in enumerate(prompts)
        ]

    def questions(self):
        return iter(())

    def drafts(self):
        return self.all

    def conclude(self, drafts):
        return [None] * len(drafts)


def _ours(engine):
    work, began = _Sequences(), None
    for _ in engine.run(work):
        if began is None and all(draft.num_sampled for draft in work.all):
            # By now the first step has been started, and on a CPU it is over.
            began, steps = time.perf_counter(), WRITTEN - 1
    return SEQUENCES * steps / (time.perf_counter() - began)


def _theirs(path, flash_attention):
    sizes = "-c", SEQUENCES * 256, "-npl", SEQUENCES, "-npp", PROMPT, "-ntg", WRITTEN
    options = "-t", torch.get_num_threads(), "-fa", flash_attention, "--output-format", "jsonl"
    output = subprocess.run(list(map(str, [PROGRAM, "-m", path, *sizes, *options])), capture_output=True, text=True)
    (line,) = [line for line in (output.stdout + output.stderr).splitlines() if "speed_tg" in line]
    return json.loads(line[line.index("{") :])["speed_tg"]


def beside_llama_cpp(engine, model, *, alone):
    ours = _ours(engine)
    print(f"\nDecoding {SEQUENCES} sequences of {PROMPT} + {WRITTEN} tokens: {ours:,.0f} tokens a second", flush=True)
    if alone or not (shutil.which(PROGRAM) and find_spec("gguf") and model.config.model_type == "llama"):
        print(f"llama.cpp is left out. It needs {PROGRAM} on the path, the gguf package and a Llama.")
        return
    from tests.support.gguf_model import save_gguf

    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        model.save_pretrained(folder, max_shard_size="1TB")
        engine.chat.tokenizer.save_pretrained(folder)
        path = save_gguf(folder, folder / "model.gguf")
        for flash_attention in ("off", "on"):
            theirs = _theirs(path, flash_attention)
            print(f"llama.cpp, flash attention {flash_attention}: {theirs:,.0f}, so {ours / theirs:.1f}×", flush=True)
