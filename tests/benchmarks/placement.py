"""The real scheduler on the paper's 88 checkpoints and 64 simulated GPUs of 80 GB. Run it with `make bench-grid`."""

from selfcorrect.models.footprint import Footprint
from selfcorrect.runtime.placement import Devices
from tests.runtime.simulation import REASONED, SCORED, SimulatedFleet, job_of

BILLIONS = [0.81, 1.6, 3.5, 6.4, 13, 22, 52, 175]
# The whole of BBQ, and the distinct prompts of the other two tasks.
REQUESTS = [REASONED] * (58_492 + 3888 + 60) + [SCORED] * (6 * 58_492 + 2 * 3888 + 3 * 60)


def simulate(gpus=64):
    devices, jobs = Devices(True, 1, 80 * 10**9), []
    for billions in BILLIONS:
        shards = devices.shards_for(Footprint(int(billions * 1e9), int(billions * 1e7), 96), 2, gpus)
        jobs += [job_of(f"{billions}B step {step}", billions * 1e9, shards, REQUESTS) for step in range(11)]
    fleet = SimulatedFleet(gpus)
    answered, problems = fleet.serve(jobs)
    assert all((counts == 1).all() for counts in answered.values())
    assert not any(problems.values())
    return fleet


if __name__ == "__main__":
    result = simulate()
    print(f"{result.busy_share:.1%} of GPU time busy, over {result.time / 3600:.1f} h, with {result.loads} loads")
