"""Which of its shards' errors a replica reports. Futures stand for Ray's references."""

from concurrent.futures import Future
from types import SimpleNamespace
from unittest.mock import MagicMock

import pytest
import ray
from ray.exceptions import ActorDiedError, RaySystemError, RayTaskError, RuntimeEnvSetupError

from selfcorrect.common.errors import ExchangeError
from selfcorrect.models.footprint import Footprint
from selfcorrect.runtime import ray_fleet
from selfcorrect.runtime.placement import Devices


def raised(error):
    return RayTaskError("follow", "", error)


class Group:
    """Three shards in the middle of a call."""

    def __init__(self, shards=3, sources=()):
        self.time, self.refs = 0, [Future() for _ in range(shards)]
        self.replica = ray_fleet.RayReplica(
            SimpleNamespace(devices=Devices(False, 1, 1), now=lambda: self.time, sources=sources), shards
        )
        list(self.replica.events(set(self.replica.calls[0].refs)))
        self.replica.calls.append(ray_fleet._Call(ray_fleet._by_rank(self.refs)))

    def fail(self, rank, error):
        self.refs[rank].set_exception(error)
        return self.events()

    def events(self):
        return list(self.replica.events({ref for ref in self.refs if ref.done()}))


@pytest.fixture(autouse=True)
def _without_ray(monkeypatch):
    monkeypatch.setattr(ray.util, "placement_group", MagicMock())
    monkeypatch.setattr(ray, "get", lambda ref: ref.result() if isinstance(ref, Future) else [])


@pytest.mark.parametrize("cause", [raised(MemoryError("full")), raised(RuntimeError("bad request")), ActorDiedError()])
def test_shards_own_failure_wins_over_its_peers_earlier_exchange_error(cause):
    group = Group()
    assert group.fail(0, raised(ExchangeError("reset"))) == []
    (fault,) = group.fail(2, cause)
    assert (fault.exchange, fault.rank, fault.out_of_memory) == (False, 2, fault.reason == "full")


def test_exchange_error_is_reported_once_all_have_failed_or_the_rest_stay_silent():
    failing, silent = Group(), Group()
    *_, (first,) = [failing.fail(rank, raised(raised(ExchangeError("reset")))) for rank in range(3)]
    assert silent.fail(1, raised(ExchangeError("reset"))) == []
    silent.time = 11
    (second,) = silent.events()
    assert [(each.exchange, each.survived, each.rank) for each in (first, second)] == [(True, False, None)] * 2


@pytest.mark.parametrize(("text", "survived"), [("CUDA error: device-side assert", False), ("KeyError", True)])
def test_worker_is_replaced_after_an_error_of_cudas(text, survived):
    assert Group(1).fail(0, raised(RuntimeError(text)))[0].survived == survived


def test_shards_of_tensors_are_reserved_as_one_worker_and_no_one_of_them_is_blamed():
    group = Group(2, [SimpleNamespace(footprint=Footprint(1, 0, 4, tensor_splits=(1, 2)))])
    assert ray.util.placement_group.call_args.args == ([{"CPU": 2.0}],)
    (fault,) = group.fail(0, raised(RuntimeError("vLLM failed")))
    assert (fault.rank, fault.outside_device, fault.survived) == (None, False, True)


@pytest.mark.parametrize(
    "error",
    [
        raised(RaySystemError(ModuleNotFoundError("No module named 'mine'"), "Traceback: ...")),
        ActorDiedError(RayTaskError("__init__", "Traceback: ...\nImportError: No module named 'mine'", ImportError())),
        RuntimeEnvSetupError("No module named 'mine'"),
    ],
)
def test_a_workers_own_error_is_shown(error):
    (fault,) = Group(1).fail(0, error)
    assert ("No module named 'mine'" in fault.reason, "Traceback" in fault.reason) == (True, False)
