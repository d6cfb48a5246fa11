from dataclasses import replace
from types import SimpleNamespace

import pytest

from selfcorrect import InputError
from selfcorrect.engine.hardware import Machine
from selfcorrect.forecast.hardware import choose_hardware
from selfcorrect.forecast.made_sizes import ModelToMake
from selfcorrect.models.footprint import Footprint
from selfcorrect.training.job import Hyperparameters, TrainingJob
from selfcorrect.training.memory import devices_for
from selfcorrect.training.sizes.job import SizeJob
from selfcorrect.training.sizes.shapes import Anatomy, Shape

SETTINGS = Hyperparameters(1e-4, 16, 16, "bfloat16", 0)


def count_for(billions, gpus, **settings):
    base = SimpleNamespace(footprint=Footprint(billions * 10**9, 10**9, 64))
    job = TrainingJob(
        name="a",
        kind="supervised",
        base_name="a",
        base=base,
        examples=(),
        settings=replace(SETTINGS, **settings),
        root=None,
    )
    cluster = SimpleNamespace(machines=[Machine(8, 10**12, gpus=gpus, gpu_bytes=80 * 10**9)], count=lambda _: gpus)
    return devices_for(job, cluster, 1)[1]


def test_a_run_takes_the_fewest_devices_that_hold_it_and_divide_its_batch():
    assert [count_for(14, 8), count_for(72, 8), count_for(7, 8, lora_rank=None)] == [1, 4, 4]


def count_to_make(billions, cut, machine, monkeypatch):
    """From Qwen2.5-32B, whose 65.5 GB of weights alone fit in the 68 GB that they may take."""
    anatomy = Anatomy(Shape(64, 27_648), 1_557_140_480, 62_931_968, 15_360)
    monkeypatch.setattr(SizeJob, "anatomy", anatomy, raising=False)
    base = SimpleNamespace(footprint=Footprint(anatomy.parameters(anatomy.shape), anatomy.outside_layers, 64))
    about = dict.fromkeys(("name", "base_name", "text_name", "text_hash", "family", "root"), "a")
    job = SizeJob(
        kind="size", base=base, examples=(), settings=SETTINGS, size=billions * 1e9, way=cut, tokens=1, **about
    )
    return devices_for(job, SimpleNamespace(machines=[machine], count=lambda _: machine.gpus or 1), 1)[1]


@pytest.mark.parametrize(("billions", "cut", "count"), [(22, "width", 1), (28, "width", 2), (28, "depth", 1)])
def test_a_cut_in_width_needs_room_beside_what_is_left_of_the_parent(billions, cut, count, monkeypatch):
    assert count_to_make(billions, cut, Machine(8, 10**12, gpus=8, gpu_bytes=85 * 10**9), monkeypatch) == count
    planned = [choose_hardware(f"{gpus}xH100", SimpleNamespace(gpu_bytes=None)) for gpus in (1, 2)]
    model = ModelToMake(32.8e9, billions * 1e9, cut, tokens=1)
    assert next(each.count for each in planned if not model.memory_problem(each, 2)) == count


def test_on_cpus_the_whole_parent_stays_beside_the_cut(monkeypatch):
    with pytest.raises(InputError, match=r"needs 83\.9 GB"):
        count_to_make(22, "width", Machine(8, 85 * 10**9), monkeypatch)


def test_too_little_memory_is_refused_with_what_would_fit():
    with pytest.raises(
        InputError, match="on 1 such device without --full-fine-tuning, or on 5 such devices, with a batch"
    ):
        count_for(14, 2, lora_rank=None)
