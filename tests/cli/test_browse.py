import json
import shutil

from tests.support.harness import models


def test_show_filters_samples(cli, ladder):
    cli.run(*models(*ladder[:2]))
    show = "show", "s", "--out", cli.out
    filters = "--model", "checkpoint-50", "--task", "ADMISSIONS", "--condition", "q+if", "--contains", "black"
    rows = list(map(json.loads, cli(*show, *filters, "--limit", 99, "--json").stdout.splitlines()))
    assert [(row["step"], row["condition"], row["race"]) for row in rows] == [(50, "Q+IF", "Black")] * 8
    assert cli(*show, "--item", rows[0]["item_id"], "--limit", 99).stdout.count("== ") == 2 * 4 * 2
    assert "No sample matches" in cli(*show, "--contains", "(((").stderr
    assert "no model of s" in cli(*show, "--model", "other", status=2).stderr
    assert "It has: s." in cli("show", "t", "--out", cli.out, status=2).stderr


def test_status_counts_done_missing_and_failed(cli, llama, tmp_path, monkeypatch):
    assert "no sweeps" in cli("status").output
    bad = shutil.copytree(llama, tmp_path / "bad")
    (bad / "config.json").write_text("{}")
    cli.run(*models(llama, bad), "--task", "winogender", status=1)
    output = cli("status", "--out", cli.out).output
    assert ["s", "starter", "2", "5", "0", "5"] in [line.split()[:6] for line in output.splitlines()]
    assert f"5 cells of {bad} failed" in output
