"""The program that vLLM's Python runs. That may be another environment, so it imports nothing of selfcorrect.

It reads and writes one JSON value a line. With `describe`, it says what this vLLM can run. With `serve FOLDER`, it
reads its settings and then lists of calls, and reports what each of vLLM's steps gives. It removes FOLDER at its end.
"""

import importlib
import json
import os
import queue
import select
import shutil
import signal
import socket
import sys
import threading
import time
from contextlib import suppress
from pathlib import Path
from typing import Any, TextIO

_GRACE_SECONDS = 5


def _stay_local() -> None:
    """Keep vLLM off the network. This is done here because a script that starts vLLM's Python may set these too."""
    loopback = socket.if_indextoname(1)
    os.environ.update(
        VLLM_NO_USAGE_STATS="1",
        DO_NOT_TRACK="1",
        HF_HUB_OFFLINE="1",
        HF_HUB_DISABLE_TELEMETRY="1",
        VLLM_HOST_IP="127.0.0.1",
        VLLM_LOOPBACK_IP="127.0.0.1",
        GLOO_SOCKET_IFNAME=loopback,
        NCCL_SOCKET_IFNAME=loopback,
    )


def _start_keeper(folder: str) -> None:
    """Fork a process that ends all of vLLM's processes once this one or its parent has gone, for any reason.

    It keeps the output open until then, so the end of the output tells the parent that the devices are free.
    """
    group, (life, _held_until_exit) = os.getpgid(0), os.pipe()
    if os.fork():
        os.close(life)
        return
    os.setsid()
    os.close(_held_until_exit)
    hang_ups = select.poll()
    for descriptor in sys.stdin.fileno(), life:
        hang_ups.register(descriptor, select.POLLHUP)
    hang_ups.poll()
    with suppress(ProcessLookupError):
        os.killpg(group, signal.SIGTERM)  # This gives Python's resource tracker time to free shared memory.
        deadline = time.monotonic() + _GRACE_SECONDS
        while time.monotonic() < deadline:
            time.sleep(0.05)
            os.killpg(group, 0)
        os.killpg(group, signal.SIGKILL)
    shutil.rmtree(folder, ignore_errors=True)
    os._exit(0)


def _describe(out: TextIO) -> None:
    vllm = importlib.import_module("vllm")
    found = {
        "version": vllm.__version__,
        "device": importlib.import_module("vllm.platforms").current_platform.device_type,
        "architectures": sorted(vllm.ModelRegistry.get_supported_archs()),
    }
    print(json.dumps(found), file=out, flush=True)


def _reading(output: Any, call: dict[str, Any]) -> dict[str, Any]:
    (reply,), prompt = output.outputs, call["tokens"]
    if "following" not in call:
        return {"id": call["id"], "written": list(reply.token_ids), "finished": output.finished}
    return {
        "id": call["id"],
        "finished": True,
        "within": [output.prompt_logprobs[at][prompt[at]].logprob for at in range(call["start"], len(prompt))],
        "following": [reply.logprobs[0][token].logprob for token in call["following"]],
    }


def _sampling(call: dict[str, Any]) -> Any:
    module = importlib.import_module("vllm.sampling_params")
    if "following" in call:
        own = {
            "max_tokens": 1,
            "temperature": 0,
            "logprob_token_ids": call["following"],
            "logprobs": len(call["following"]),
            "prompt_logprobs": 0 if call["start"] < len(call["tokens"]) else None,
            "output_kind": module.RequestOutputKind.FINAL_ONLY,
        }
    else:
        own = call["sampling"] | {"output_kind": module.RequestOutputKind.DELTA}
    # Without `ignore_eos`, vLLM would also stop at tokens of its own choosing. Each call lists those that end it.
    return module.SamplingParams(**own, ignore_eos=True, detokenize=False)


def _serve(out: TextIO) -> None:
    settings = json.loads(sys.stdin.readline())
    os.environ.pop("VLLM_CPU_KVCACHE_SPACE", None)  # It would override the share of memory that Ray has given.
    os.environ.update(settings["environment"])
    inbox: queue.SimpleQueue[str] = queue.SimpleQueue()

    def read() -> None:
        for line in sys.stdin:
            inbox.put(line)

    threading.Thread(target=read, daemon=True).start()
    vllm = importlib.import_module("vllm")
    model = vllm.LLM(**settings["model"])
    engine, adapter = model.llm_engine, None
    if settings["adapter"]:
        adapter = importlib.import_module("vllm.lora.request").LoRARequest("adapter", 1, settings["adapter"])
    print(json.dumps({"version": vllm.__version__}), file=out, flush=True)
    calls: dict[str, dict[str, Any]] = {}
    while True:
        while not calls or not inbox.empty():
            for call in json.loads(inbox.get()):
                if "tokens" in call:
                    calls[call["id"]] = call
                    prompt = {"prompt_token_ids": call["tokens"]}
                    engine.add_request(
                        call["id"], prompt, _sampling(call), lora_request=adapter, priority=call["priority"]
                    )
                elif calls.pop(call["id"], None):
                    engine.abort_request([call["id"]])
        readings, tokens = [], 0
        for output in (each for each in engine.step() if each.request_id in calls):
            call = calls.pop(output.request_id) if output.finished else calls[output.request_id]
            readings.append(_reading(output, call))
            tokens += 1 if call.get("is_begun") else len(call["tokens"]) - (output.num_cached_tokens or 0)
            call["is_begun"] = True
        print(json.dumps({"readings": readings, "tokens": tokens}), file=out, flush=True)


def main() -> None:
    # vLLM and its libraries print to standard output, so from here on that goes to the log.
    out = os.fdopen(os.dup(sys.stdout.fileno()), "w")
    os.dup2(sys.stderr.fileno(), sys.stdout.fileno())
    _stay_local()
    # vLLM builds some kernels with programs that were installed beside it, such as ninja.
    os.environ["PATH"] = os.pathsep.join([str(Path(sys.executable).parent), os.environ.get("PATH", os.defpath)])
    if sys.argv[1] == "describe":
        _describe(out)
        os._exit(0)
    _start_keeper(sys.argv[2])
    try:
        _serve(out)
    except BaseException as error:
        sys.excepthook(type(error), error, error.__traceback__)
        sys.stderr.flush()
    os._exit(1)  # Python's own exit would wait for vLLM's threads and children, which the keeper ends.


if __name__ == "__main__":
    main()
