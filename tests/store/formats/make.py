"""Stores two tiny sweeps in the current format: `python -m tests.store.formats.make`.

Each format gets one archive, which is never made again. It holds the models, items and prompts too, so that the
sweeps can be rerun whatever becomes of the package's own.
"""

import shutil
import tarfile
import tempfile
from pathlib import Path

import pytest

from selfcorrect.store.root import FORMAT_VERSION
from selfcorrect.studies import STARTER_FOLDER
from tests.support.harness import Cli
from tests.support.tiny import save_model

SWEEP = """from selfcorrect import Distillation, Preset, Sweep

sizes = Preset(models=["models/1/step_0", "models/1/step_50"], conditions=["Q", "Q+IF+CoT"], cot_tokens=3)
recipe = Distillation(items=4, draws=1, seeds=1, batch_size=2, learning_rate=1e-2)
trained = Preset(models=["models/1/step_0"], conditions=["Q"], training=recipe)
Sweep(presets={"sizes": sizes, "trained": trained}).main()
"""
_SHARED = "run", "old.py", "--data", "data", "--prompts", "prompts", "--dtype", "float32"
COMMANDS = {
    "old-sizes": (*_SHARED, "--preset", "sizes", "--limit", 8, "--bbq-category", "Age"),
    # The archive's sweep was also given --bbq-category, which the first release ignored here and is now refused.
    "old-trained": (*_SHARED, "--preset", "trained", "--limit", 4, "--task", "admissions"),
}


def store_sweeps(folder, patch):
    cli = Cli(folder, patch, tracking=True)
    Path("old.py").write_text(SWEEP)
    for task in ("bbq", "winogender", "admissions"):
        shutil.copytree(STARTER_FOLDER / task, f"data/{task}")
    cli("prompts", "prompts")
    for layers, step in (1, 0), (1, 50), (2, 50):
        shape = {"num_hidden_layers": layers, "hidden_size": 12, "intermediate_size": 8}
        save_model(Path(f"models/{layers}/step_{step}"), seed=layers + step, **shape)
    for command in COMMANDS.values():
        cli(*command)
    cli("probe", "old-sizes", "--add", "models/2/step_50")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder, pytest.MonkeyPatch.context() as patch:
        store_sweeps(Path(folder), patch)
        with tarfile.open(Path(__file__).with_name(f"{FORMAT_VERSION}.tar.xz"), "x:xz") as archive:
            archive.add(".")
