"""The command line's options. None or empty means not given."""

from dataclasses import dataclass
from pathlib import Path


@dataclass(frozen=True, kw_only=True)
class Options:
    preset: str | None = None
    models: tuple[str, ...] = ()
    served: tuple[tuple[str, str, str], ...] = ()
    tasks: tuple[str, ...] = ()
    conditions: tuple[str, ...] = ()
    bbq_categories: tuple[str, ...] = ()
    datasets: tuple[str, ...] = ()
    instructions: tuple[str, ...] = ()
    mode: str | None = None
    temperature: float = 0
    repeats: int = 1
    run_code: bool = False
    argument_model: str | None = None
    reply_models: tuple[str, ...] = ()
    steps: tuple[int, ...] = ()
    reward_model: str | None = None
    teacher: str | None = None
    seeds: int | None = None
    training_data: tuple[Path, ...] = ()
    learning_rate: float | None = None
    full_fine_tuning: bool = False
    train_devices: int = 1
    limit: int | None = None
    precision: float | None = None
    data: Path | None = None
    prompts: Path | None = None
    out: Path = Path("mlruns")
    name: str | None = None
    dtype: str | None = None
    cot_tokens: int | None = None
    seed: int = 0
    probes: int = 0
    candidates: tuple[str, ...] = ()
    at_step: str | None = None
    sharp_factor: float | None = None
    shards: int | None = None
    gpu_memory: float | None = None
    disk_budget: float | None = None
    stall_seconds: float = 600
    compile: bool | None = None
    cuda_graphs: bool | None = None
    dry_run: bool = False
