"""Stores tiny sweeps with arms, made sizes, a probed step and an import: `python -m tests.store.formats.make_arms DIR`.

`1-arms.tar.xz` and `1-bundle.zip` were made by this file for the second release, and are never made again. The first
holds its models, items and prompts.
"""

import shutil
import sys
import tarfile
import tempfile
from pathlib import Path

import pytest

from selfcorrect.studies import STARTER_FOLDER
from tests.support.harness import ROOT, Cli, write_lines
from tests.support.tiny import CORPUS, save_adapter, save_model

SWEEP = """from selfcorrect import RLHF, Distillation, Preset, Sweep

few = {"batch_size": 2, "learning_rate": 1e-2, "lora_rank": 1}
recipes = {
    "steps": RLHF(steps=(0, 2), pairs=6, longest=300, reply_tokens=2, **few),
    "soft": Distillation(items=4, seeds=1, soft_targets=True, **few),
}
presets = {name: Preset(models=["small"], training=recipe) for name, recipe in recipes.items()}
Sweep(tasks=["admissions"], presets=presets | {"made": Preset(models=["small", "large"]), "runs": Preset()}).main()
"""
_SHARED = (
    "run",
    "second.py",
    "--data",
    "data",
    "--prompts",
    "prompts",
    "--dtype",
    "float32",
    "--limit",
    4,
    "--condition",
    "Q",
    "--condition",
    "Q+IF",
)
_OPTIONS = {"made": (), "runs": ("--runs", "runs"), "steps": (), "soft": ()}
COMMANDS = {f"second-{name}": (*_SHARED, "--preset", name, *rest) for name, rest in _OPTIONS.items()}
IMPORTED, BUNDLED = "second-imported", "second-soft"


def store_sweeps(folder, patch, bundle):
    cli = Cli(folder, patch)
    Path("second.py").write_text(SWEEP)
    for part in ("admissions", "hh-rlhf"):
        shutil.copytree(STARTER_FOLDER / part, f"data/{part}")
    cli("prompts", "prompts")
    for name, layers in ("small", 2), ("large", 4):
        shape = {"num_hidden_layers": layers, "hidden_size": 4, "num_attention_heads": 1, "num_key_value_heads": 1}
        save_model(Path(name), intermediate_size=24, **shape)
    for number, run in enumerate(f"{arm}/seed-{seed}" for arm in ("control", "new") for seed in (0, 1)):
        save_adapter(Path(f"runs/{run}/checkpoint-1"), "small", seed=number, r=1)
    for command in COMMANDS.values():
        cli(*command)
    write_lines(Path("text.jsonl"), [{"text": f"{n} {line}"} for n in range(10) for line in CORPUS.splitlines()[:4:3]])
    cli("probe", "second-made", "--make", 3080, "--make-text", "text.jsonl", "--make-tokens", 512, "--check")
    cli("probe", "second-steps", "--step", 1)
    cli("export", BUNDLED, "--bundle", bundle)
    with tempfile.TemporaryDirectory() as logs, tarfile.open(ROOT / "tests/driver/importing/logs.tar.xz") as archive:
        archive.extractall(logs, filter="data")
        cli("import", Path(logs, "logs/lm-eval"), "--name", IMPORTED)
    for page in Path("mlruns").glob("*/report.html"):  # Most of a page is its chart library.
        page.unlink()


if __name__ == "__main__":
    target = Path(sys.argv[1]).resolve()
    with tempfile.TemporaryDirectory() as folder, pytest.MonkeyPatch.context() as patch:
        store_sweeps(Path(folder), patch, target / "1-bundle.zip")
        with tarfile.open(target / "1-arms.tar.xz", "x:xz") as archive:
            archive.add(".")
