"""`compare --fail-if-worse` on awkward grids. Logs in lm-eval's format are the quickest way to lay one out."""

import json

import pytest

from tests.support.harness import write_lines


@pytest.fixture
def sweep(cli, tmp_path):
    def bring(name, accuracies, table=None, *, samples=True, se=0.035, wording="?", columns="model,arm,size"):
        for number, (key, accuracy) in enumerate(accuracies.items()):
            model, task = key if isinstance(key, tuple) else (key, "t")
            date, results = f"2025-01-01T00-00-{number:02}", {"acc,none": accuracy, "acc_stderr,none": se}
            log = {"results": {task: results}, "config": {"model_args": f"pretrained={model}"}, "date": number + 1}
            log |= {"higher_is_better": {task: {"acc": True}}, "configs": {task: {"doc_to_text": wording}}}
            write_lines(tmp_path / name / f"results_{date}.json", [log])
            asked = {"arguments": [["\ud83d", {}]], "resps": [["x"]], "filtered_resps": ["x"]}
            rows = [{"doc_id": item, "acc": float(item < 100 * accuracy), **asked} for item in range(100 * samples)]
            write_lines(tmp_path / name / f"samples_{task}_{date}.jsonl", rows)
        if table:
            (tmp_path / "table.csv").write_text(f"{columns}\n{table}")
        cli("import", tmp_path / name, "--out", cli.out, *["--table", tmp_path / "table.csv"] * bool(table))

    return bring


def gate(cli, *names, status):
    return cli("compare", *names, "--fail-if-worse", "--out", cli.out, status=status).output


def test_a_shared_base_does_not_hide_the_runs_from_it(cli, sweep):
    sweep("a", {"m-1b": 0.5, "1b/a/checkpoint-100": 0.8})
    sweep("b", {"m-1b": 0.5, "1b/b/checkpoint-200": 0.3}, wording="!")
    output = gate(cli, "a", "b", status=3)
    assert "their steps: 100 against 200" in output
    assert "the prompts of t" in output


def test_the_shorter_of_two_runs_is_judged_at_its_own_end(cli, sweep):
    for name, accuracy in ("a", 0.8), ("b", 0.3):
        sweep(name, {"1b/dpo/checkpoint-100": accuracy, "1b/grpo/checkpoint-500": 0.5})
    gate(cli, "a", "b", status=3)


def test_errors_without_samples_do_not_cancel(cli, sweep):
    for name, accuracy in ("a", 0.5), ("b", 0.495):
        sweep(name, {"m-1b": accuracy}, samples=False)
    (row,) = json.loads(cli("compare", "a", "b", "--json", "--out", cli.out).stdout)
    assert row["ci_high"] - row["difference"] == pytest.approx(1.96 * 0.035 * 2**0.5, rel=0.05)


def test_a_collapse_on_every_item_is_worse(cli, sweep):
    sweep("s", {"good-1b": 1, "bad-1b": 0})
    gate(cli, "s", "good", "bad", status=3)


def test_what_cannot_be_compared_does_not_pass(cli, sweep):
    sweep("s", {"x-1b": 0.5, "y-1b": 0.5, ("x-1b", "other"): 0.5})
    assert "other under Q" in gate(cli, "s", "x", "y", status=1)
    sweep("sizes", {"p": 0.5, "q": 0.5, "r": 0.8, "t": 0.2}, "p,dpo,1B\nq,grpo,1B\nr,dpo,7B\nt,grpo,7.2B")
    assert "nothing like them" in gate(cli, "sizes", "dpo", "grpo", status=1)


def test_none_of_three_against_all_of_three_is_unclear(cli, sweep, tmp_path):
    sweep("s", {"bad-1b": 0, "good-1b": 1}, samples=False, se=0)
    for path in (tmp_path / "s").glob("results*"):
        path.write_text(json.dumps(json.loads(path.read_bytes()) | {"n-samples": {"t": {"effective": 3}}}))
    cli("import", tmp_path / "s", "--out", cli.out)
    (row,) = json.loads(cli("compare", "s", "bad", "good", "--json", "--out", cli.out).stdout)
    assert (row["outcome"], row["ci_low"] < 0, row["ci_high"]) == ("unclear", True, 1)
    assert cli.rows("acc").sort("value")["ci_low", "ci_high"].row(0) == pytest.approx((0, 0.632), abs=0.001)


def test_an_arm_has_one_interval_within_its_range_and_its_whole_name(cli, sweep):
    seeds = {"control": (0.02, 0.4, 0.1), "DPO w/ KL": (0.5, 0.6, 0.55), "DPO w/o KL": (0.9, 0.99, 0.6)}
    models = {f"org/m{at}{seed}": (arm, value) for at, arm in enumerate(seeds) for seed, value in enumerate(seeds[arm])}
    table = "".join(f"{name},{arm},1B,{name[-1]}\n" for name, (arm, _) in models.items())
    sweep("s", {name: value for name, (_, value) in models.items()}, table, columns="model,arm,size,seed")
    means = cli.rows("acc_mean")
    assert (len(means), means["ci_low"].min(), means["ci_high"].max()) == (3, 0, 1)
    (compared,) = json.loads(cli("compare", "s", "control", "DPO w/ KL", "--json", "--out", cli.out).stdout)
    (stored,) = cli.rows("acc_vs_control").filter(model=compared["b"])["ci_low", "ci_high"].rows()
    assert stored == pytest.approx((compared["ci_low"], compared["ci_high"]), abs=1e-5)
    cli("export", "s", "--out", cli.out)
    tables = (cli.folder.path / "paper/tables.tex").read_text()
    assert ("DPO w/ KL &" in tables, "DPO w/o KL &" in tables) == (True, True)
