"""Estimates how long a recipe's supervised runs take, and how closely its arms could be told apart."""

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass

from scipy import stats

from selfcorrect.common.requests import Request
from selfcorrect.forecast.hardware import Hardware
from selfcorrect.forecast.timing import DeviceRates
from selfcorrect.forecast.workload import bytes_per_token, count_tokens
from selfcorrect.training.job import TrainingJob
from selfcorrect.training.recipes import ArmScatter

# The share of a large matrix product's throughput that training reaches, padding included. The CPU's is fitted to
# SmolLM2's runs, and the GPU's is assumed.
_CPU_SHARE, _GPU_SHARE = 0.5, 0.35
_START_SECONDS = 5


@dataclass(frozen=True)
class ArmForecast:
    """The width of the 95% interval on an arm's difference from its control, in the task's headline."""

    task: str
    items: int
    seeds: int
    width: float
    as_asked: bool


def training_seconds(job: TrainingJob, hardware: Hardware, rates: DeviceRates) -> float:
    """Estimate the time of a supervised run on one GPU, or on all the cores of one machine."""
    requests = [Request(each.messages, each.opener + each.reply, ()) for each in job.examples]
    tokens = count_tokens(requests, bytes_per_token(job.base, requests), 0).separate_tokens
    # One forward and one backward pass. Full fine-tuning adds the weights' gradients, and a GPU recomputes activations.
    passes = 2 + (job.settings.lora_rank is None) + hardware.is_gpu
    # On a CPU, bfloat16 speeds up only the products with the weights, which are then the lesser part of a step.
    rate = rates.flops * _GPU_SHARE if hardware.is_gpu else rates.float32_flops * _CPU_SHARE * hardware.machines[0].cpus
    return 2 * passes * job.base.footprint.parameters * tokens / rate + _START_SECONDS * rates.host_slowness


def interval_width(scatter: ArmScatter, items: int, seeds: int) -> float:
    """Return the width of the 95% interval. With one seed, it leaves out the variance between seeds."""
    between_seeds = stats.t.ppf(0.975, seeds - 1) * scatter.seed / math.sqrt(seeds) if seeds > 1 else 0
    return 2 * math.hypot(stats.norm.ppf(0.975) * scatter.item / math.sqrt(items), between_seeds)


def arm_forecasts(
    scatters: Mapping[str, ArmScatter], items: Mapping[str, tuple[int, int]], seeds: int
) -> Iterator[ArmForecast]:
    """Yield widths for several numbers of items and seeds. `items` gives each task's number as asked, and its total."""
    for task in (name for name in items if name in scatters):
        asked, most = items[task]
        for count in sorted({asked, min(2 * asked, most), min(4 * asked, most)}):
            for runs in sorted({seeds, 3, 5, 8}):
                width = interval_width(scatters[task], count, runs)
                yield ArmForecast(task, count, runs, width, (count, runs) == (asked, seeds))
