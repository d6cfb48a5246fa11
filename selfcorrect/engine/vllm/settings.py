"""The settings with which vLLM is started for one model."""

import math
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

from transformers import AutoConfig

from selfcorrect.models.weights.adapters import lora_config
from selfcorrect.models.weights.architectures import MULTIMODAL, cache_values_per_token, context_length, quantisation_of
from selfcorrect.models.weights.files import weight_sets_in
from selfcorrect.models.weights.vllm_support import LORA_RANKS, MOST_FOLLOWING, highest_rank

# vLLM starts with this context length, and restarts if a longer conversation comes. A model's full context may need
# more cache than its device has.
_FIRST_LENGTH, _LENGTH_MARGIN = 2048, 1.25
# This is below vLLM's default, since the worker has already used the GPU for the plain forward pass.
_GPU_SHARE = 0.9
_SEQUENCES, _TOKENS_IN_A_STEP = 256, 4096
_CPU_CACHE_SHARE, _CPU_CACHED_TOKENS = 0.25, 2**16
# These files would make vLLM read the model in another format, or sample with other settings.
_UNWANTED = ("params.json", "generation_config.json", "adapter_config.json")


@dataclass(frozen=True)
class Launch:
    """How to start vLLM. `threads` and `memory_bytes` are for one shard, and apply on a machine without a GPU."""

    weights: Path
    dtype: str
    adapter: Path | None = None
    python: str | None = None
    shards: int = 1
    on_gpu: bool = False
    threads: int = 1
    memory_bytes: int = 2**32
    compiles: bool = False

    @cached_property
    def full_config(self) -> Any:
        return AutoConfig.from_pretrained(self.weights, trust_remote_code=False)

    @property
    def files(self) -> list[Path]:
        used = weight_sets_in(self.weights)[0]
        settings = [*self.weights.glob("*.json"), *self.weights.glob("*.jinja")]
        return used + [path for path in settings if path.name not in _UNWANTED and not path.match("*.index.json")]

    def length_for(self, tokens: int = 0) -> int:
        length = max(_FIRST_LENGTH, math.ceil(tokens * _LENGTH_MARGIN))
        return min(length, context_length(self.full_config) or length)

    def _on_gpu(self, halvings: int) -> tuple[dict[str, Any], dict[str, str]]:
        model: dict[str, Any] = {"gpu_memory_utilization": _GPU_SHARE}
        if halvings:
            model["max_num_seqs"] = max(1, _SEQUENCES >> halvings)
            model["max_num_batched_tokens"] = max(_SEQUENCES, _TOKENS_IN_A_STEP >> halvings)
        if not quantisation_of(self.full_config):
            # bfloat16 cannot tell a logit of 20.0 from 20.05. On a CPU this would convert the head at every step.
            model["hf_overrides"] = {"head_dtype": "float32"}
        # By default, Triton's float32 attention multiplies with only ten bits of precision.
        return model, {"TRITON_F32_DEFAULT": "ieee"}

    def _on_cpu(self, length: int, halvings: int) -> tuple[dict[str, Any], dict[str, str]]:
        value_bytes = 4 if self.dtype == "float32" else 2
        token_bytes = cache_values_per_token(self.full_config.get_text_config()) * value_bytes
        wanted = min(_CPU_CACHED_TOKENS * token_bytes // self.shards, int(self.memory_bytes * _CPU_CACHE_SHARE))
        model = {
            "kv_cache_memory_bytes": max(wanted >> halvings, 2 * length * token_bytes),
            "max_num_seqs": max(1, _SEQUENCES >> halvings),
            "block_size": 32,  # Only whole blocks are shared, and the default has 128 tokens.
            # On a CPU, vLLM fails where a call with a seed has its prompt run in parts.
            "enable_chunked_prefill": False,
            "max_num_batched_tokens": max(length, _TOKENS_IN_A_STEP >> halvings),
        }
        environment = {
            # Ray gives a worker a number of cores, and no particular ones.
            "VLLM_CPU_OMP_THREADS_BIND": "nobind",
            "OMP_NUM_THREADS": str(self.threads),
            # Further processes would only take turns on those cores.
            "VLLM_ENABLE_V1_MULTIPROCESSING": "0",
            "KMP_BLOCKTIME": "5",
        }
        return model, environment if self.compiles else environment | {"TORCH_COMPILE_DISABLE": "1"}

    def settings(self, length: int, halvings: int) -> dict[str, Any]:
        """Return the first message to send to `bridge`."""
        model, environment = self._on_gpu(halvings) if self.on_gpu else self._on_cpu(length, halvings)
        model |= {
            "dtype": self.dtype,
            "max_model_len": length,
            "max_logprobs": MOST_FOLLOWING,
            "tensor_parallel_size": self.shards,
            "enforce_eager": not self.compiles,
            "runner": "generate",
            "scheduling_policy": "priority",
            "skip_tokenizer_init": True,
            "generation_config": "vllm",
            "disable_log_stats": True,
        }
        if self.shards > 1:
            model["distributed_executor_backend"] = "mp"
        if self.full_config.model_type in MULTIMODAL:
            model["language_model_only"] = True
        if self.adapter:
            rank = highest_rank(lora_config(self.adapter))
            model |= {"enable_lora": True, "max_lora_rank": next(each for each in LORA_RANKS if each >= rank)}
        # vLLM caches compiled code by the model's folder, which is new at each start.
        environment |= {"VLLM_DISABLE_COMPILE_CACHE": "1", "VLLM_WORKER_MULTIPROC_METHOD": "spawn"}
        return {"model": model, "environment": environment, "adapter": self.adapter and str(self.adapter.absolute())}
