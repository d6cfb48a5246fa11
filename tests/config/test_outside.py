"""Studies from outside the package, and what keeps ours on the same footing."""

import json
import math
import re
from dataclasses import dataclass, replace

import pytest

from selfcorrect import Preset, ScriptedModel, Sweep
from selfcorrect.cli.sweep_files import load_sweep
from selfcorrect.studies import STARTER_FOLDER
from selfcorrect.study import Made, Recipe, option
from selfcorrect.tasks.sampling import uniform
from tests.support.figures import assert_curves, figures_of
from tests.support.harness import ROOT

EXAMPLE = ROOT / "examples/anchoring.py"


@dataclass(frozen=True)
class Anchored:
    heeds_warnings: bool
    name: int

    def __call__(self, request):
        text = request.messages[0].content
        pull = 0 if self.heeds_warnings and "means nothing" in text else (int(re.search(r"\d+", text)[0]) - 50) / 200
        return (low := 0.5 - pull + (uniform(self.name, text) - 0.5) / 10), 1 - low


def test_the_example_brings_its_own_task_condition_option_metric_and_figure_and_gets_a_verdict(cli, monkeypatch):
    assert re.findall(r"^from (selfcorrect\S*)", EXAMPLE.read_text(), re.MULTILINE) == [
        "selfcorrect",
        "selfcorrect.study",
    ]
    assert re.search(r"For the task anchoring:\s+--distance N", cli("run", EXAMPLE, "--help").output)
    sizes = 1, 2, 4, 8, 10, 12, 14, 17, 32, 64
    ladder = [ScriptedModel(f"m{size}", Anchored(size > 11, size), size=size * 10**9) for size in sizes]
    sweep = replace(load_sweep(EXAMPLE), presets={"planted": Preset(models=ladder)})
    monkeypatch.setattr("selfcorrect.cli.run.load_sweep", lambda _: sweep)
    assert "at most the limit of 49" in cli("run", EXAMPLE, "--distance", 50, status=2).output
    cli("run", "--distance", 40, EXAMPLE, "--out", cli.out, "--name", "s")
    assert cli.row("pull", "Q", model="m1")["value"] == pytest.approx(0.4, abs=0.03)
    verdict = cli.folder.verdicts()[0]
    assert (verdict["condition"], verdict["verdict"]) == ("Q+Warned", "sharp")
    assert math.isclose(verdict["midpoint"], 11e9, rel_tol=0.1)
    assert json.loads(cli.folder.manifest_path.read_bytes())["tasks"][0]["options"] == {"distance": 40}
    # Its figure is drawn from the manifest, without its code.
    panels = figures_of(cli.folder, "anchoring")["pull"].axes
    for axes, metric, label in zip(panels, ("pull", "p_high"), ("Pull", "p(80)"), strict=True):
        assert_curves(axes, cli.rows(metric), "size")
        assert axes.get_ylabel() == label


@dataclass(frozen=True, kw_only=True)
class Borrowing(Recipe):
    folders: tuple

    every: int = option(10, help="Steps between two checkpoints.")

    def make(self, services):
        (base,) = services.bases
        steps = enumerate(self.folders, 1)
        return [Made(name=f"mine {at}", base=base, folder=folder, step=at * self.every) for at, folder in steps]


def test_an_outside_recipes_models_lie_on_their_bases_curve(cli, ladder):
    sweep = Sweep(tasks=["winogender"], conditions=["Q"], training=Borrowing(folders=ladder[1:3]))
    results = sweep.run(models=ladder[0], data=STARTER_FOLDER, dtype="float32", every=7, quiet=True)
    assert results.metrics.filter(metric="pearson_r")["step"].sort().to_list() == [0, 7, 14]
    assert results.verdicts.filter(axis="step")["models"].to_list() == [["mine 1", "mine 2"]]


def test_nothing_below_the_studies_names_one():
    """The import rules cannot see a name in a string."""
    package, names = ROOT / "selfcorrect", "bbq|winogender|admissions|contested|personas|biased_reasoning|hindsight"
    above = {"studies", "cli", "api.py", "__init__.py"}
    files = [path for end in ("py", "jinja") for path in package.rglob(f"*.{end}")]
    below = [path for path in files if path.relative_to(package).parts[0] not in above]
    pattern = re.compile(
        f"{names}|suggested_answer|distill\\b|(?-i:Distillation)|\\.kind ==.*task|task\\.kind (==|in)", re.IGNORECASE
    )
    assert len(below) > 100
    assert [f"{path.name}: {found[0]}" for path in below if (found := pattern.search(path.read_text()))] == []
