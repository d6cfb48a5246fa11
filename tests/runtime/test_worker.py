import os
import threading
import weakref
from types import SimpleNamespace

import pytest
import torch

from selfcorrect.common.errors import ExchangeError, ModelError
from selfcorrect.common.requests import Status
from selfcorrect.engine.contract import Device
from selfcorrect.runtime.worker import Worker

DEVICE = Device(1, 10**9)


class Backend:
    """It is its own source. Each batch takes a cache, and then fails."""

    def __init__(self, fail=None):
        self.fail, self.cache = fail, lambda: None

    def load(self, dtype, device):
        return self

    def take_status(self):
        return Status()

    def answer(self, requests, halvings):
        cache = torch.zeros(8)
        cache.cycle, self.cache = cache, weakref.ref(cache)
        yield []
        try:
            raise KeyError("a first error, whose traceback holds the cache as well")
        except KeyError:
            self.fail()


def raising(kind, text, cause=None):
    def fail(*_):
        raise kind(text) from cause

    return fail


def test_batch_that_runs_out_of_memory_leaves_none_held_for_the_retry(monkeypatch):
    worker, backend, held_when_emptied = Worker(DEVICE, 10), Backend(lambda: torch.empty(2**58)), []
    worker.load(backend, "float32")
    monkeypatch.setattr(torch.cuda, "empty_cache", lambda: held_when_emptied.append(backend.cache() is not None))
    with pytest.raises(MemoryError) as raised:
        list(worker.answer([], 0))
    assert (held_when_emptied, raised.value.__context__) == ([False], None)


def test_last_models_blocks_are_released_before_the_next_loads(monkeypatch):
    worker, first, steps = Worker(DEVICE, 10), Backend(), []
    worker.load(first, "float32")
    first.cycle = first
    first = weakref.ref(first)
    monkeypatch.setattr(torch.cuda, "empty_cache", lambda: steps.append("held" if first() else "released"))
    worker.load(SimpleNamespace(load=lambda *_: steps.append("loaded")), "float32")
    assert steps == ["released", "loaded"]


def test_worker_that_was_given_a_gpu_does_not_run_without_it(monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    with pytest.raises(RuntimeError, match="was given a GPU"):
        Worker(Device(1, 10**9, cuda=True), 10).load(Backend(), "float16")


@pytest.mark.parametrize(
    ("fail", "kind"),
    [
        (raising(ExchangeError, "connection reset"), ExchangeError),
        (raising(ExchangeError, "NCCL: out of memory"), MemoryError),
        (raising(ModelError, "it does not load", ValueError("header too small")), ModelError),
        (raising(ModelError, "it does not load", RuntimeError("CUDA error: uncorrectable ECC error")), RuntimeError),
        (raising(ModelError, "it does not load", ExchangeError("connection reset")), ExchangeError),
    ],
)
def test_errors_are_sorted_by_their_cause(fail, kind):
    with pytest.raises(kind):
        Worker(DEVICE, 10).load(SimpleNamespace(load=fail), "float32")


def test_shards_join_on_rays_interface_and_a_failure_is_the_networks(monkeypatch):
    monkeypatch.setattr(os, "environ", {"GLOO_SOCKET_IFNAME": "chosen"})
    monkeypatch.setattr("ray.util.get_node_ip_address", lambda: "127.0.0.1")
    monkeypatch.setattr("psutil.net_if_addrs", lambda: {"eth1": [SimpleNamespace(address="127.0.0.1")], "eth2": []})
    monkeypatch.setattr("torch.distributed.TCPStore", raising(torch.distributed.DistNetworkError, "timed out"))
    with pytest.raises(ExchangeError, match="could not connect"):
        Worker(DEVICE, 10).join(("127.0.0.1", 1), 1, 2)
    assert (os.environ["GLOO_SOCKET_IFNAME"], os.environ["NCCL_SOCKET_IFNAME"]) == ("chosen", "=eth1")


def test_a_long_pass_is_reported_while_its_tokens_move_and_a_hung_one_is_silent(monkeypatch):
    monkeypatch.setattr("selfcorrect.runtime.worker._REPORT_SECONDS", 0.001)
    backend, released, counts = Backend(), threading.Event(), iter([5, 0, 0, 7, 0])

    def answer(*_):
        released.wait(10)
        yield [(0, "done")]

    def take_status():
        if (tokens := next(counts, None)) is None:
            released.set()
        return Status(tokens or 0)

    backend.answer, backend.take_status = answer, take_status
    (worker := Worker(DEVICE, 10)).load(backend, "float32")
    assert list(worker.answer([], 0)) == [([], Status(5)), ([], Status(7)), ([(0, "done")], Status(0))]


def test_reading_the_weights_again_counts_as_life_for_as_long_as_a_load_may_take(monkeypatch):
    monkeypatch.setattr("selfcorrect.runtime.worker._REPORT_SECONDS", 0.001)
    backend, released, seconds = Backend(), threading.Event(), iter([1, 9, 11])
    backend.answer = lambda *_: iter(() if released.wait(10) else [[]])
    backend.take_status = lambda: Status(loading_seconds=next(seconds, 0) or released.set() or 0)
    (worker := Worker(DEVICE, 10)).load(backend, "float32")
    assert [status.loading_seconds for _, status in worker.answer([], 0)] == [1, 9]
