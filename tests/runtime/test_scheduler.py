import pytest
from hypothesis import given
from hypothesis import strategies as st

from selfcorrect.common.errors import ModelError
from selfcorrect.engine.hardware import Machine
from selfcorrect.models.footprint import Footprint
from selfcorrect.runtime.placement import Devices
from tests.benchmarks import placement
from tests.runtime.simulation import REASONED, SCORED, SimulatedFleet, job_of

GPU_80 = Devices(True, 1, 80 * 10**9)


@given(
    st.lists(st.tuples(st.integers(1, 4), st.integers(1, 900)), min_size=1, max_size=6),
    st.integers(4, 9),
    st.sampled_from([0, 0.15]),
    st.integers(0, 99),
)
def test_every_request_is_answered_once_and_nothing_stays_reserved(models, devices, fault_rate, seed):
    jobs = [job_of(n, 2e10 * shards, shards, [REASONED] * count) for n, (shards, count) in enumerate(models)]
    fleet = SimulatedFleet(devices, fault_rate, seed)
    answered, problems = fleet.serve(jobs, batch_size=64)
    assert all((counts == 1).all() for counts in answered.values())
    assert problems == dict.fromkeys(range(len(jobs)))
    assert not fleet.replicas


def test_idle_devices_become_replicas_only_where_they_repay_their_loading():
    long, short = SimulatedFleet(8), SimulatedFleet(8)
    long.serve([job_of("a", 8e9, 1, [REASONED] * 300_000)])
    short.serve([job_of("a", 8e9, 1, [SCORED] * 10_000)])
    assert (long.loads, short.loads) == (8, 1)
    assert long.busy_share > 0.9


def test_next_checkpoint_downloads_while_this_one_runs_on_the_same_workers():
    fleet = SimulatedFleet(1)
    fleet.serve([job_of(step, 8e9, 1, [SCORED] * 20_000) for step in range(10)])
    # One start, then ten reads of 16 s. Each download in the open would add 16 s more.
    assert fleet.time - fleet.busy_seconds == pytest.approx(20 + 10 * 16, abs=5)


def first_loads(models):
    """The fleet of eight that served these billions and shards, and the time and source of each one's first load."""
    jobs = [job_of(n, billions * 1e9, shards, [REASONED] * 4000) for n, (billions, shards) in enumerate(models)]
    (fleet := SimulatedFleet(8)).serve(jobs)
    firsts = {}
    for time, source in fleet.loaded:
        firsts.setdefault(source, time)
    return fleet, [(time, source) for source, time in firsts.items()]


@pytest.mark.parametrize("shards", [2, 4, 8])
def test_small_models_run_while_the_first_large_ones_download_and_then_make_way(shards):
    fleet, loads = first_loads([(13, 1)] * 3 + [(1, 1)] * 10 + [(32, shards)] * 5)
    assert [source.footprint.parameters / 1e9 for _, source in loads[:13]] == [1] * 8 + [32] * 5
    first_large = loads[8 : 8 + 8 // shards]
    assert len({round(time) for time, _ in first_large}) == 1
    assert all(fleet.fetched_at[source] < time - 5 for time, source in first_large)


def test_small_models_of_unequal_sizes_do_not_keep_devices_from_a_large_one():
    _, loads = first_loads([(1, 1), (3, 1), (7, 1), (14, 1), (70, 4), (70, 4)])
    assert [source.footprint.parameters / 1e9 for _, source in loads[:2]] == [70, 70]


@pytest.mark.parametrize(("grows_at", "fails"), [(900, False), (10**9, True)])
def test_cluster_is_given_time_to_grow_but_not_for_ever(grows_at, fails):
    fleet = SimulatedFleet(8, grows_at=grows_at, at_first=2)
    _, problems = fleet.serve([job_of("large", 1e11, 8, [SCORED] * 99), job_of("small", 1e9, 1, [SCORED] * 99)])
    assert (problems["small"], "did not free or add 8 devices" in str(problems["large"])) == (None, fails)


def test_model_whose_batches_always_fail_is_given_up():
    fleet = SimulatedFleet(1, fault_rate=1)
    _, problems = fleet.serve([job_of("a", 1e9, 1, [SCORED] * 10**5)])
    assert "always fail" in problems["a"]
    assert fleet.loads < 30


@pytest.mark.parametrize(("billions", "shards"), [(7, 1), (32, 1), (52, 2), (72, 3), (175, 6)])
def test_shards_follow_from_size_and_memory(billions, shards):
    assert GPU_80.shards_for(Footprint(billions * 10**9, 10**9, 96), 2, 64) == shards


# Llama 3.1 8B, Qwen3 32B and Llama 3.1 70B.
SMALL = Footprint(8 * 10**9, 10**9, 32, 32 * 2 * 8 * 128)
MEDIUM = Footprint(32 * 10**9, 15 * 10**8, 64, 64 * 2 * 8 * 128)
LARGE = Footprint(70 * 10**9, 2 * 10**9, 80, 80 * 2 * 8 * 128)


@pytest.mark.parametrize(
    ("footprint", "gpus", "reasoning_share", "shards"),
    [
        (MEDIUM, 8, 0.7, 2),
        (MEDIUM, 8, 0, 1),
        (MEDIUM, 8, 0.1, 1),
        (MEDIUM, 1, 0.7, 1),
        (MEDIUM, 3, 0.7, 3),
        (SMALL, 8, 1, 1),
        (LARGE, 12, 0, 3),
        (LARGE, 3, 1, 3),
    ],
)
def test_more_shards_are_taken_only_where_reasoning_clearly_gains(footprint, gpus, reasoning_share, shards):
    assert GPU_80.shards_for(footprint, 2, gpus, reasoning_share=reasoning_share) == shards


def test_shards_that_were_asked_for_or_that_run_on_cpus_ignore_the_cache():
    assert GPU_80.shards_for(MEDIUM, 2, 8, 1, reasoning_share=1) == 1
    assert Devices(False, 8, 80 * 10**9).shards_for(MEDIUM, 2, 8, reasoning_share=1) == 1


def test_model_that_can_never_fit_is_refused_with_the_numbers():
    with pytest.raises(ModelError, match="350 GB of weights do not fit on 4 GPUs with 80 GB each"):
        GPU_80.shards_for(Footprint(175 * 10**9, 10**9, 96), 2, 4)


def test_large_machine_without_gpus_runs_as_many_models_as_its_memory_holds():
    machine = Machine(64, 100 * 10**9)
    assert [Devices.of([machine], size).cpus for size in (10**9, 30 * 10**9)] == [8, 32]


@pytest.mark.slow
def test_papers_grid_keeps_64_gpus_busy():
    assert placement.simulate().busy_share >= 0.9
