"""The Ray actor that holds a model, or one shard of it."""

import gc
import os
import re
import socket
import sys
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import suppress
from dataclasses import replace
from datetime import timedelta
from typing import Any

import psutil

from selfcorrect.common.errors import ExchangeError, ModelError, describe
from selfcorrect.common.requests import Backend, Outcome, Request, Status
from selfcorrect.engine.contract import Device, Source
from selfcorrect.runtime.process_settings import collect_rarely

_REPORT_SECONDS = 0.5


def is_cuda_error(text: str) -> bool:
    return bool(re.search("CUDA|CUBLAS|CUDNN|NCCL", text))


def _release_memory() -> None:
    """Free the unused memory that torch's allocator would otherwise keep."""
    gc.collect()
    # Scripted and served models never import torch.
    if torch := sys.modules.get("torch"):
        torch.cuda.empty_cache()


def _choose_network(address: str) -> None:
    """Make gloo and NCCL use the interface that Ray uses. Their own choices may not reach the other nodes."""
    for name, addresses in psutil.net_if_addrs().items():
        if address in {each.address for each in addresses}:
            os.environ.setdefault("GLOO_SOCKET_IFNAME", name)
            os.environ.setdefault("NCCL_SOCKET_IFNAME", f"={name}")  # Without the sign, eth1 also means eth10.
    # End the process when a call fails or times out. Other modes wait for ever, or go on with incomplete data.
    os.environ["TORCH_NCCL_ASYNC_ERROR_HANDLING"] = "3"


class Worker:
    def __init__(self, device: Device, timeout_seconds: float) -> None:
        collect_rarely()
        self._device, self._timeout = device, timedelta(seconds=timeout_seconds)
        self._backend: Backend | None = None
        self._store: Any = None
        self._out_of_step = False
        # One pass can take a minute, so the model runs on a thread beside the one that reports. It is always the same
        # thread, since torch keeps its settings and its pool of workers by thread.
        self._thread = ThreadPoolExecutor(1, "model")

    def locate(self) -> list[tuple[str, str, str]]:
        """Return the node id, address and name of each GPU. CUDA is not used, so this works on a bad GPU too."""
        import ray

        node = ray.get_runtime_context().get_node_id(), ray.util.get_node_ip_address()
        return [(*node, str(gpu)) for gpu in ray.get_gpu_ids()]

    def _require_gpu(self) -> None:
        if self._device.cuda:
            import torch

            if not torch.cuda.is_available():
                raise RuntimeError("the worker was given a GPU, but CUDA finds none. Check nvidia-smi on its node")

    def open_rendezvous(self, count: int) -> tuple[str, int]:
        """Listen for the other shards, on the address that Ray uses and no other."""
        import ray
        from torch.distributed import TCPStore

        host = ray.util.get_node_ip_address()
        listener = socket.create_server((host, 0), family=socket.AF_INET6 if ":" in host else socket.AF_INET)
        port = listener.getsockname()[1]
        self._store = TCPStore(
            host, port, count, True, self._timeout, wait_for_workers=False, master_listen_fd=listener.detach()
        )
        return host, port

    def join(self, rendezvous: tuple[str, int], rank: int, count: int) -> None:
        import ray
        from torch.distributed import TCPStore

        from selfcorrect.models.weights.shards import Shard

        self._require_gpu()
        _choose_network(ray.util.get_node_ip_address())
        try:
            self._store = self._store or TCPStore(*rendezvous, count, False, self._timeout)
            self._device = replace(self._device, shard=Shard.join(self._store, rank, count, self._timeout))
        except (RuntimeError, OSError) as error:
            raise ExchangeError(f"the shards could not connect ({describe(error)})") from None

    def _simple_error(self, error: BaseException) -> Exception:
        """Return a simpler error, which the driver can unpickle without torch and which keeps no tensor alive."""
        # If this shard went on to the next batch, it would pair its tensors with the others' old ones.
        self._out_of_step = self._device.shard is not None
        if isinstance(error, ModelError):
            # Loading reports every failure as a damaged model, which is never retried. A device's fault should be.
            cause = error.__cause__
            if not isinstance(cause, Exception) or not (isinstance(cause, ExchangeError) or is_cuda_error(str(cause))):
                return ModelError(str(error))
            error = cause
        text = describe(error)
        if isinstance(error, MemoryError) or "out of memory" in text or "can't allocate memory" in text:
            return MemoryError(str(error)[:400] if type(error) is MemoryError and error.args else text[:200])
        return ExchangeError(str(error)) if isinstance(error, ExchangeError) else RuntimeError(text)

    def _guarded(self, work: Callable[[], None]) -> None:
        if self._out_of_step:
            raise RuntimeError("an earlier call failed")
        try:
            work()
        except (Exception, SystemExit) as error:  # The user's script may call sys.exit.
            failure = self._simple_error(error)
        else:
            return
        # Outside the except block the first error is freed, with the tensors that would crowd out the retry.
        if isinstance(failure, MemoryError):
            with suppress(RuntimeError):
                _release_memory()
        raise failure

    def load(self, source: Source, dtype: str, *_prerequisites: None) -> None:
        def work() -> None:
            self._require_gpu()
            self._backend = None
            _release_memory()
            self._backend = source.load(dtype, self._device)

        self._thread.submit(self._guarded, work).result()

    def answer(self, requests: Sequence[Request], halvings: int) -> Iterator[tuple[list[Outcome], Status]]:
        """Yield outcomes as they finish, so that a long batch shows progress and loses little if it is interrupted."""
        backend = self._backend
        assert backend is not None
        steps: deque[list[Outcome]] = deque()
        running = self._thread.submit(self._guarded, lambda: steps.extend(backend.answer(requests, halvings)))
        is_over = False
        while not is_over:
            is_over = bool(wait([running], _REPORT_SECONDS).done)
            finished, status = [steps.popleft() for _ in range(len(steps))], backend.take_status()
            # Nothing is sent without progress, since silence is how the driver detects a model that hangs.
            is_loading = 0 < status.loading_seconds < self._timeout.total_seconds()
            if finished or status.tokens or status.notices or is_loading:
                yield [outcome for outcomes in finished for outcome in outcomes], status
        running.result()

    def follow(self, requests: Sequence[Request], halvings: int) -> None:
        """Run this shard's part of a batch. Every shard computes every outcome, but only the first reports them."""
        for _ in self.answer(requests, halvings):
            pass
