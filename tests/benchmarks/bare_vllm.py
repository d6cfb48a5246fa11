"""vLLM as its own users would run it, tuned for the benchmark. Its Python runs this, with no selfcorrect at hand.

It reads a line of prompts in tokens, and writes a line with the seconds that they took and what they gave.
"""

import json
import os
import sys
import time


def main():
    out = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)
    os.environ.update(VLLM_NO_USAGE_STATS="1", VLLM_HOST_IP="127.0.0.1", GLOO_SOCKET_IFNAME="lo", HF_HUB_OFFLINE="1")
    from vllm import LLM, SamplingParams
    from vllm.platforms import current_platform

    tuned = {"block_size": 32} if current_platform.is_cpu() else {}
    model = LLM(**json.loads(sys.argv[1]), **tuned, max_model_len=2048, generation_config="vllm", seed=0)
    for line in sys.stdin:
        prompts, samplings = json.loads(line)
        began = time.perf_counter()
        outputs = model.generate(
            [{"prompt_token_ids": each} for each in prompts],
            [SamplingParams(**each, detokenize=False) for each in samplings],
            use_tqdm=False,
        )
        seconds, replies = time.perf_counter() - began, [each.outputs[0] for each in outputs]
        results = [
            [reply.logprobs[0][token].logprob for token in each["logprob_token_ids"]]
            if "logprob_token_ids" in each
            else list(reply.token_ids)
            for reply, each in zip(replies, samplings, strict=True)
        ]
        print(json.dumps([seconds, results]), file=out, flush=True)


if __name__ == "__main__":
    main()
