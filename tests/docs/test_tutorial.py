"""Follows the tutorial with tiny models under the real names and sizes."""

import re
import shlex
from dataclasses import replace

import pytest

from selfcorrect.cli.sweep_files import load_sweep
from selfcorrect.engine import resolve
from tests.docs import findings
from tests.docs.manual import TUTORIAL, commands_in, stand_in
from tests.support.harness import ROOT
from tests.support.tiny import save_model

SHOWN = re.findall(r"```text\n(.*?)```", TUTORIAL.read_text(), re.DOTALL)


def wording(text):
    """Return an output without its numbers, since tiny models give different ones."""
    return re.sub(r"\s+", " ", re.sub(r"[+<-]?\d[\d.e-]*", "#", text)).strip()


@pytest.mark.slow
def test_the_tutorial_leads_from_make_run_to_a_verdict_and_a_figure(drawing, tmp_path_factory, monkeypatch):
    hub, presets = tmp_path_factory.mktemp("hub"), load_sweep(ROOT / "sweeps/grid.py").presets
    sizes = {model.id: round(model.size) for name in ("quick", "pythia") for model in presets[name].models}
    small = {"num_hidden_layers": 1, "max_position_embeddings": 8192}
    folders = {name: save_model(hub / str(seed), seed=seed, **small) for seed, name in enumerate(sizes)}
    stand_in(monkeypatch, lambda name, _: folders.get(name, hub / "0"))  # The plan also looks up larger siblings.

    def as_published(model, *arguments, found=resolve._resolve_checkpoint, **options):
        resolved = found(model, *arguments, **options)
        if model.id not in sizes:  # A probe looks the stored models up again, by their folders.
            return resolved
        return replace(resolved, size=sizes[model.id], family=resolve.family_in(model.id))

    monkeypatch.setattr(resolve, "_resolve_checkpoint", as_published)
    (recipe,) = re.findall(r"^run:.*\n\t\S+ (.*)", (ROOT / "Makefile").read_text(), re.MULTILINE)
    trial = drawing(*shlex.split(recipe)).output
    *_, sentence, command = trial.splitlines()
    assert (sentence.startswith("Next: "), "Conclusions" in trial) == (True, False)
    assert "are no evidence of bias" in wording("\n".join(trial.splitlines()[-8:]))
    assert shlex.split(command)[:2] == ["selfcorrect", "plan"]
    assert "About " in drawing(*shlex.split(command)[1:], "--hardware", "h100").output
    commands = list(commands_in(TUTORIAL))
    printed = [drawing(*words).output for words in commands]

    # The conversation is a starter item's here, and the last verdict is that of random weights.
    table, _, too_few, advice, _ = zip(SHOWN, printed, strict=True)
    for shown, output in table, too_few, advice:
        assert [line for line in shown.splitlines() if wording(line) not in wording(output)] == []
    assert f"selfcorrect {shlex.join(commands[-1])}\n" in printed[-2]
    assert SHOWN[1].splitlines()[0] in printed[1]
    assert len(drawing.loads) == 1
    assert "A verdict needs" not in drawing("threshold", "first").output
    paths = re.findall(r"`(mlruns/\S+)`", TUTORIAL.read_text())
    assert [path for path in paths if (drawing.out.parent / path).is_file()] == paths != []


@pytest.mark.parametrize("page", [TUTORIAL, ROOT / "README.md"], ids=lambda page: page.name)
def test_the_verdict_shown_is_that_of_the_kept_rows(page):
    kept = findings.verdicts("grid-pythia")["winogender", "Q+IF", "pearson_r_change"]
    ((word, level),) = re.findall(r"pythia: (\w+)\n  It stays near (\S+),", page.read_text())
    assert word == kept["verdict"]
    # Rows alone are fitted with independent errors, and a sweep with paired ones.
    assert float(level) == pytest.approx(float(re.search(r"near (\S+),", kept["reason"])[1]), abs=0.002)
