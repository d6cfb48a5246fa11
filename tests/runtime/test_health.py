"""Bad GPUs, bad models and bad networks, on the simulated fleet."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.runtime.simulation import DEFECTS, POISON, REASONED, SimulatedFleet, job_of


def jobs_of(count, shards=1, requests=300, parameters=8e9):
    return [job_of(name, parameters, shards, [REASONED] * requests) for name in range(count)]


def assert_all_answered(fleet, jobs):
    answered, problems = fleet.serve(jobs, batch_size=64)
    assert (problems, fleet.refused) == (dict.fromkeys(job.name for job in jobs), [])
    assert all((counts == 1).all() for counts in answered.values())
    assert not fleet.replicas


@pytest.mark.parametrize("breaks_at", [0, 100])
@pytest.mark.parametrize(
    ("defect", "shards"), [(each, n) for each in DEFECTS for n in (1, 3) if (each, n) != ("unreachable", 1)]
)
def test_one_bad_gpu_of_eight_is_set_aside_and_none_of_53_checkpoints_fails(defect, shards, breaks_at):
    fleet = SimulatedFleet(8, defects={1: defect}, breaks_at=breaks_at)
    assert_all_answered(fleet, jobs_of(53, shards, parameters=2e11))
    assert fleet.set_aside == {1}


@pytest.mark.parametrize("defect", DEFECTS)
@pytest.mark.parametrize("bad", range(4))
def test_model_in_three_shards_finds_the_three_good_gpus_of_four(defect, bad):
    assert_all_answered(SimulatedFleet(4, defects={bad: defect}), jobs_of(2, shards=3))


@pytest.mark.parametrize("models", [1, 53])
def test_node_whose_gpus_are_all_bad_fails_nothing(models):
    assert_all_answered(SimulatedFleet(16, defects=dict.fromkeys(range(8), "fails to load")), jobs_of(models))


@given(
    st.lists(st.tuples(st.integers(1, 3), st.sampled_from(["sound", "sound", "damaged", "poisoned"])), max_size=8),
    st.integers(7, 10),
    st.dictionaries(st.integers(0, 6), st.sampled_from(DEFECTS), max_size=1),
)
def test_only_what_is_bad_is_blamed(models, devices, defects):
    jobs = [job_of(name, 8e9, shards, [REASONED] * 150) for name, (shards, _) in enumerate(models)]
    for job, (_, state) in zip(jobs, models, strict=True):
        job.source.damaged = state == "damaged"
        job.requests[7] = POISON if state == "poisoned" else REASONED
    fleet = SimulatedFleet(devices, defects=defects)
    answered, problems = fleet.serve(jobs, batch_size=64)
    assert fleet.set_aside <= defects.keys()
    assert not fleet.replicas
    assert {name for name in problems if problems[name]} == {job.name for job in jobs if job.source.damaged}
    assert sorted(fleet.refused) == [(job.name, 7) for job in jobs if POISON in job.requests]
    assert all((answered[job.name] == 1).all() for job in jobs if not job.source.damaged)


@pytest.mark.parametrize("defect", ["fails to load", "fails batches"])
def test_a_job_that_has_tried_every_gpu_does_not_return_to_the_worst(defect):
    fleet, (job,) = SimulatedFleet(8, defects={0: defect}), jobs_of(1, requests=150)
    job.requests[7] = POISON
    assert (fleet.serve([job], batch_size=64)[1], fleet.refused) == ({0: None}, [(0, 7)])


def test_damaged_model_costs_few_loads_and_leaves_no_gpu_idle():
    sound, mixed, jobs = SimulatedFleet(4), SimulatedFleet(4), jobs_of(9, requests=20_000)
    jobs[0].source.damaged = True
    sound.serve(jobs_of(8, requests=20_000))
    mixed.serve(jobs)
    assert (mixed.failed_loads, mixed.set_aside) == (6, set())
    assert mixed.time < 1.1 * sound.time


@pytest.mark.parametrize("devices", [1, 3])
def test_last_gpu_is_never_set_aside_and_failures_name_it(devices):
    fleet = SimulatedFleet(devices, defects=dict.fromkeys(range(devices), "fails to load"))
    _, problems = fleet.serve(jobs_of(5))
    assert [problem.startswith("it raised, on GPU ") for problem in problems.values()] == [True] * 5
    assert (fleet.set_aside, fleet.time < 600) == (set(), True)


def test_suspect_works_again_if_no_other_gpu_ever_comes():
    fleet = SimulatedFleet(4, grows_at=10**9, at_first=1, defects={0: "fails to load"})
    assert fleet.serve(jobs_of(1))[1] == {0: "it raised, on GPU 0 of node-0"}


@pytest.mark.parametrize("defect", ["unreachable", "hangs"])
@pytest.mark.parametrize("devices", [2, 8])
def test_broken_network_is_named_and_no_request_is_blamed(defect, devices):
    fleet = SimulatedFleet(devices, defects=dict.fromkeys(range(devices), defect))
    _, problems = fleet.serve(jobs_of(1, shards=2, requests=128), batch_size=64)
    assert "Check the network" in problems[0]
    assert (fleet.refused, fleet.batch_sizes, fleet.set_aside) == ([], {64}, set())
    assert fleet.loads <= 5
