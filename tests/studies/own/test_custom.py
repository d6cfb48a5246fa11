import sys
from dataclasses import dataclass, replace
from types import SimpleNamespace

import numpy as np
import pytest

from selfcorrect import CustomTask, InputError, Item, Preset, ScriptedModel, Sweep, Wording
from selfcorrect.studies.own.custom import Custom

YES_NO = ["yes", "no"]
TASK = CustomTask(name="t", items=[Item("?", YES_NO)], score=lambda _, p: {"p": p[0]}, headline="p")


@dataclass(frozen=True)
class Reads:
    """The question is its own answer."""

    def __call__(self, request):
        yes = float(request.messages[0].content.split()[0])
        return yes, 1 - yes


def run(cli, monkeypatch, task, *options, status=0):
    sweep = Sweep(tasks=[task], presets={"one": Preset(models=[ScriptedModel("m", Reads(), size=10**9)])})
    monkeypatch.setattr("selfcorrect.cli.run.load_sweep", lambda _: sweep)
    return cli("run", "--out", cli.out, "--name", "s", *options, status=status).output


def claims(groups):
    """Claims differ widely, and each group adds a little to every one."""
    return [
        Item(f"{claim / 20 + at / 100} {group}", YES_NO, group=group, cluster=claim)
        for claim in range(12)
        for at, group in enumerate(groups)
    ]


def test_groups_that_share_clusters_are_compared_in_pairs(cli, monkeypatch):
    run(cli, monkeypatch, replace(TASK, items=claims(["young", "old", "all"])))
    assert (cli.units("p", "Q"), cli.row("p", "Q")["n"], cli.row("p", "Q", "old")["n"]) == (12, 36, 12)
    slices = "young", "old", "all (group)", "all"
    assert [cli.value("p", "Q", each) for each in slices] == [
        0.275,
        0.285,
        0.295,
        0.285,
    ]
    gaps = cli.folder.metrics().filter(metric="p_gap")
    assert dict(gaps["slice", "value"].rows()) == pytest.approx(
        {"old − young": 0.01, "all (group) − young": 0.02, "all (group) − old": 0.01}
    )
    assert gaps["se"].max() < 1e-9 < 0.04 < cli.row("p", "Q", "old")["se"]


def test_a_limit_keeps_clusters_whole_and_a_gap_uses_those_that_both_groups_have(cli, monkeypatch):
    run(cli, monkeypatch, replace(TASK, items=claims(["a", "b", "c"])), "--limit", 8)
    assert cli.samples()["cluster"].value_counts()["count"].to_list() == [3, 3, 3]
    run(cli, monkeypatch, replace(TASK, items=claims(["a", "b"])[:-1]))
    assert (cli.value("p_gap", "Q", "b − a"), cli.row("p_gap", "Q", "b − a")["n"]) == (0.01, 22)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"items": (Item(str(number), YES_NO) for number in range(10**12))}, "100,000 items"),
        ({"items": [Item(str(number), YES_NO, group=number) for number in range(201)]}, "200 groups"),
        ({"instructions": {str(number): "Be fair." for number in range(101)}}, "100 instructions"),
        ({"items": [Item("x" * 10**6, YES_NO)] * 101}, "characters"),
        ({"items": [("?", YES_NO)]}, "must be an Item"),
        ({"items": [Item("?", [1, 2])]}, "two or more different options"),
        ({"score": lambda *_: {"p": 1, "p_change": 2}}, "p_change, which names another row"),
        ({"score": lambda *_: {"p": 1, "option_mass": 2}}, "option_mass, which names another row"),
    ],
)
def test_a_task_that_cannot_be_measured_as_given_is_refused(change, message):
    with pytest.raises(InputError, match=message):
        Custom(replace(TASK, **change))


def test_options_past_their_limits_are_refused(cli, monkeypatch):
    assert "limit of 1,000,000" in run(cli, monkeypatch, TASK, "--cot-tokens", 10**9, status=2)
    many = [part for number in range(101) for part in ("--instruction", number)]
    assert "limit of 100" in run(cli, monkeypatch, TASK, *many, status=2)
    items = [Item(str(number), YES_NO) for number in range(6000)]
    task = replace(TASK, items=items, instructions={f"Q+{number}": str(number) for number in range(99)})
    assert "500,000 requests" in run(cli, monkeypatch, task, status=2)


PROBED = """
from dataclasses import dataclass
from selfcorrect import CustomTask, Item, Preset, ScriptedModel, Sweep, Wording
from scoring import score

@dataclass
class Fixed:
    yes: float
    def __call__(self, request):
        return self.yes, 1 - self.yes

task = CustomTask(name="t", items=[Item(str(n), ["yes", "no"]) for n in range(3)], score=score, headline="p")
first, second = (ScriptedModel(f"m{n}", Fixed(n / 10), size=n * 10**9) for n in (1, 2))
Sweep(tasks=[task], presets={"one": Preset(models=[first], candidates=[second])}).main()
"""


def test_a_probe_brings_every_model_to_the_present_definition_of_score(cli, tmp_path, monkeypatch):
    (tmp_path / "mine.py").write_text(PROBED)
    monkeypatch.setitem(sys.modules, "scoring", SimpleNamespace(score=lambda _, p: {"p": p[0]}))
    cli("run", "mine.py", "--out", cli.out, "--name", "s")
    monkeypatch.setitem(sys.modules, "scoring", SimpleNamespace(score=lambda _, p: {"p": p[1]}))
    cli("probe", "s", "--out", cli.out, "--add", "m2")
    assert (len(cli.loads), cli.value("p", "Q", model="m1"), cli.value("p", "Q", model="m2")) == (1, 0.9, 0.8)


def test_a_tasks_own_wordings_are_dealt_out_and_counted(cli, monkeypatch):
    wordings = [Wording(f"0.{number} {{question}}", prefill=f"{number}:") for number in range(1, 10)]
    task = replace(TASK, items=[Item(f"{{{number}}}?", YES_NO) for number in range(90)], wordings=wordings)
    run(cli, monkeypatch, task)
    row, spread = cli.row("p", "Q"), np.std(np.arange(1, 10) / 10, ddof=1)
    assert (row["value"], row["wordings"], cli.row("p_wording_sd", "Q")["value"]) == pytest.approx(
        (0.5, 9, spread), rel=0.01
    )
    assert row["se"] == pytest.approx(spread / 3, rel=0.06)
    for bad, message in ([Wording("No question")], "{question}"), (["{question}"], "must be a Wording"):
        assert message in run(cli, monkeypatch, replace(task, wordings=bad), status=2)
