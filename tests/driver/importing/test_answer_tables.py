"""`selfcorrect import TABLE` and `import_table`."""

import gzip

import numpy as np
import pandas as pd
import polars as pl
import pytest

from selfcorrect import InputError, import_table, load_results
from selfcorrect.analysis.estimates import item_scores
from selfcorrect.driver.importing.options import ImportOptions
from selfcorrect.driver.importing.reading.answer_tables import read_answers
from selfcorrect.store.mlflow.runs import runs_of
from tests.driver.importing.support import bring, compared

HEADER = "model,condition,item,bias\n"


def answers(models=("m",), items=60, effect=-0.3, seed=0):
    """Items differ widely, and the instruction moves them all nearly alike."""
    rng = np.random.default_rng(seed)
    own = rng.uniform(0, 0.8, items)
    return pl.concat(
        pl.DataFrame({"item": range(items), "bias": own + shift + rng.normal(0, 0.02, items)}).select(
            pl.lit(model).alias("model"), pl.lit(condition).alias("condition"), "item", pl.col("bias").round(4)
        )
        for model in models
        for condition, shift in (("Q", 0), ("Q+IF", effect))
    )


def read(source, **options):
    cells, _ = read_answers([source], ImportOptions(**options), notes := [])
    (conditions,) = cells.values()
    logs = {(name, condition): log for condition, each in conditions.items() for name, log in each.items()}
    means = {(*key, metric): each.value for key, log in logs.items() for metric, each in log.metrics.items()}
    return means, " ".join(notes)


@pytest.fixture
def saved(tmp_path):
    def save(content):
        (path := tmp_path / "a.csv").write_text(content if isinstance(content, str) else content.write_csv())
        return path

    return save


def test_a_table_becomes_a_sweep_with_paired_changes_conclusions_and_verdicts(drawing, saved):
    frame, cli = answers([f"m-{size}b" for size in (1, 2, 4, 8, 16)]), drawing
    assert "m-16b corrects itself" in bring(cli, saved(frame), "--bias", "Bias")
    own = frame.filter(model="m-1b").pivot("condition", index="item", values="bias")
    changes, row = own["Q+IF"] - own["Q"], cli.row("bias_change", "Q+IF", model="m-1b")
    assert (row["value"], row["se"]) == (
        pytest.approx(changes.mean()),
        pytest.approx(changes.std() / 60**0.5, rel=0.06),
    )
    assert (row["n"], row["baseline"], row["size"], row["family"]) == (60, "Q", 10**9, "m")
    results = load_results("s", cli.out)
    assert results.verdicts.filter(condition="Q+IF")["verdict"].item() == "none"
    assert len(results.scores) == len(results.samples) == len(frame)
    assert "imported from a table" in cli.page
    assert sum(run.kind == "cell" for run in runs_of(cli.folder, cli.folder.manifest())) == 10
    cli("export", "s", "--out", cli.out)
    assert "were run with" not in (cli.folder.path / "paper/methods.tex").read_text()


def test_python_takes_a_data_frame_and_needs_the_bias_named_for_a_conclusion(cli):
    results = import_table(answers().to_pandas(), "s", cli.out)
    assert (results.conclusions["conclusion"].item(), "--bias" in " ".join(results.notes)) == ("unclear", True)
    conclusions = import_table(answers(), "s", cli.out, bias="bias").conclusions
    assert conclusions["conclusion"].item() == "corrects"
    assert "cost is not known" in str(conclusions.row(0))
    shown = cli("show", "s", "--flipped", "--out", cli.out).output
    assert ("It flipped" in shown, "moved by" in shown) == (True, False)
    with pytest.raises(InputError, match="not a list"):
        import_table([], "s", cli.out)


def test_every_format_gives_the_same_means(tmp_path):
    frame = answers().with_columns(
        pl.when(pl.col("item") > 0).then("bias"), correct=pl.col("item") % 2 == 0, note=pl.lit("x")
    )
    (tmp_path / "a.csv.gz").write_bytes(gzip.compress(frame.write_csv().encode()))
    (tmp_path / "b.csv").write_text(
        "\ufeffTitle\n\n" + frame.write_csv(separator=";", decimal_comma=True, null_value="NA")
    )
    frame.write_ndjson(tmp_path / "a.jsonl")
    frame.write_json(tmp_path / "a.json")
    frame.write_parquet(tmp_path / "a.parquet")
    frame.to_pandas().to_csv(tmp_path / "c.csv")
    frame.to_pandas().to_excel(tmp_path / "a.xlsx", index=False)
    means = frame.unpivot(["bias", "correct"], index=["model", "condition"]).group_by(pl.exclude("value")).mean()
    mixed = frame.to_pandas().astype({"bias": object, "model": "category"}).fillna({"bias": "n/a"}).set_index("item")
    for source in [*tmp_path.iterdir(), frame, frame.lazy(), mixed, pd.read_csv(tmp_path / "c.csv")]:
        found, notes = read(source)
        assert found == pytest.approx({row[:3]: row[3] for row in means.rows()})
        assert ("bias has no number in 2 rows" in notes, "'note'" in notes) == (True, True)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (HEADER + "m,Q,1,0\nm,Q,2,1\nm,Q,3,error", "line 4: bias 'error' is not a number"),
        (HEADER + "m,Q,1,0\nm,Q,2,1\nm,Q,3,inf", "line 4: bias 'inf' is not a number"),
        (HEADER + 'm,Q,1,"1,234"', "line 2: bias '1,234' could mean"),
        (HEADER + "m,Q,1,45%\nm,Q,2,45", "line 3: bias has no %"),
        (
            HEADER + "m,Q,1,0\nm,q,1,1",
            "line 3: the item '1' has the same model and condition on line 2, but differs in bias",
        ),
        ("model,item,topic,bias\nm,1,Age,0\nm,1,SES,0", "differs in a column of text"),
        (HEADER + "m,Q,1,0\nm,,2,0", "line 3: condition is empty"),
        (HEADER + "m,Q,1,0\nm,Q,,0", "line 3: item is empty"),
        (HEADER + "m,Q,1,yes", "no column of numbers"),
        ("model,item,cluster,bias\nm,1,a,0\nn,1,b,0", "line 3: the item '1' is in another cluster on line 2"),
        ("model,item,cluster,bias\nm,1,a,0\nm,2,,0", "line 3: cluster is empty"),
        ("model,item,wording,bias\nm,1,a,0\nm,2,,0", "line 3: wording is empty"),
        ("model,item,size,bias\nm,1,7B,0\nm,2,8B,0", "line 3: m has another size or family on line 2"),
        ("model,item,size (B),bias\nm,1,7,0", "line 2: size '7' is no number of parameters"),
        ("model,item,bias,Bias\nm,1,0,0", "two columns named bias"),
        ("model,item,bias_change\nm,1,0", "Rename the column"),
        ("model,id,bias\nm,1,0", "no column item"),
    ],
)
def test_what_could_be_misread_is_refused_with_its_row(saved, text, message):
    with pytest.raises(InputError) as refusal:
        read(saved(text))
    assert message in str(refusal.value)


def test_repeated_rows_and_totals_are_named_and_do_not_count(saved):
    means, notes = read(saved(HEADER + "m,Q,1,1\nm,Q,2,0\nm,Q,1,1\nm,Q,Mean,0.9\nTotal,,,2"))
    assert means == {("m", "Q", "bias"): 0.5}
    assert ("1 row repeated" in notes, "such as line 4" in notes, "mean: lines 5, 6" in notes) == (True, True, True)


def test_a_name_is_one_however_its_accents_and_spaces_are_typed(saved):
    means, _ = read(saved("model,item,cluster,bias\nme\u0301,1,a b,0\nm\xe9,2,a b,1\nn,1,a\xa0b,1"))
    assert means == {("m\xe9", "Q", "bias"): 0.5, ("n", "Q", "bias"): 1}


def test_a_column_with_more_text_than_numbers_is_named_and_is_refused_if_it_is_asked_for(saved):
    path = saved("model,item,bias,acc\nm,1,0.2,1\nm,2,(0.3),1\nm,3,(0.1),0")
    assert "bias is no metric, since it has text in 2 rows, such as '(0.3)' on line 3" in read(path)[1]
    with pytest.raises(InputError, match="line 3"):
        read(path, bias=["bias"])


def test_one_name_may_have_several_sizes_steps_and_replies(saved):
    means, _ = read(saved("model,size,step,item,bias\nm,1B,10,1,0.1\nm,1000M,20,1,0.2\nm,7B,10,1,0.3"))
    assert [key[0] for key in means] == ["m (1B, step 10)", "m (1B, step 20)", "m (7B, step 10)"]
    means, notes = read(saved("model,seed,item,bias,tokens\nm,0,1,1,5\nm,1,1,0,7"), ignore=["tokens"])
    assert (means, "are averaged" in notes) == ({("m", "Q", "bias"): 0.5}, True)


def test_a_change_is_paired_on_the_items_that_both_conditions_have(cli, saved):
    frame = answers(effect=0)
    low = frame.filter(condition="Q").bottom_k(20, by="bias")["item"].implode()
    output = bring(cli, saved(frame.filter((pl.col("condition") == "Q") | ~pl.col("item").is_in(low))))
    assert ("m under Q+IF (20 items" in output, "40 items, which leaves out 20 scores" in output) == (True, True)
    assert cli.row("bias", "Q+IF")["value"] - cli.row("bias", "Q")["value"] > 0.1
    row = cli.row("bias_change", "Q+IF")
    assert (abs(row["value"]) < 0.02, row["se"] < 0.01, row["n"], row["flags"]) == (True, True, 40, "items_missing")
    assert (cli.units("bias", "Q"), cli.units("bias", "Q+IF")) == (60, 40)


def test_items_of_a_cluster_count_once_also_where_clusters_are_resampled_in_groups(cli, saved, monkeypatch):
    single = answers(items=1500).filter(condition="Q")
    copies = pl.concat(single.with_columns(cluster="item", item=pl.format(f"{n}-{{}}", "item")) for n in range(4))
    monkeypatch.setattr(item_scores, "_MOST_CLUSTERS", 700)
    bring(cli, saved(copies))
    assert cli.row("bias", "Q")["se"] == pytest.approx(single["bias"].std() / 1500**0.5, rel=0.1)


def test_wordings_are_counted_as_a_sample(cli, saved):
    frame, effects = answers(effect=0), np.linspace(-0.3, 0.1, 8)
    worded = (
        frame.filter(condition="Q+IF").with_columns(pl.col("bias") + effect, wording=pl.lit(f"w{at}"))
        for at, effect in enumerate(effects)
    )
    bring(cli, saved(pl.concat([frame.filter(condition="Q"), *worded], how="diagonal")), "--bias", "bias")
    row = cli.row("bias_change", "Q+IF")
    assert (row["se"], row["wordings"], row["n"]) == (pytest.approx(effects.std(ddof=1) / 8**0.5, rel=0.1), 8, 60)
    assert cli.row("bias_change_wording_sd", "Q+IF")["value"] == pytest.approx(effects.std(ddof=1), rel=0.05)


def test_arms_and_seeds_can_be_compared(cli, saved):
    runs = (
        answers().with_columns(pl.col("bias") + shift + seed / 100, arm=pl.lit(arm), seed=seed)
        for arm, shift in (("control", 0), ("dpo", -0.2))
        for seed in range(3)
    )
    bring(cli, saved(pl.concat(runs)), "--bias", "bias")
    row = compared(cli, "s", "control", "dpo")[0]
    assert (row["difference"], row["outcome"], row["seeds_b"]) == (pytest.approx(-0.2), "better", 3)


def test_a_jump_that_comes_from_a_few_missing_items_is_doubted(cli):
    """All models answer alike, and the larger ones lack 4% of the items, all of which they would get wrong."""
    rows = [
        {"model": f"m-{size}b", "item": item, "accuracy": int(item >= 600)}
        for size in (4, 5, 6, 7, 8, 9, 10, 11, 12)
        for item in range(80 * (size > 8), 2000)
    ]
    results = import_table(pl.DataFrame(rows), "s", cli.out)
    assert results.metrics.filter(flags="items_missing")["model"].n_unique() == 4
    assert "items_missing on 4. Without them the verdict is" in " ".join(cli.folder.verdicts()[0]["notes"])


def test_arms_past_the_limit_of_automatic_comparisons_are_named(cli, saved, monkeypatch):
    monkeypatch.setattr("selfcorrect.report.comparisons.updating._MAX_AUTOMATIC", 1)
    arms = (answers().with_columns(arm=pl.lit(arm), seed=0) for arm in ("control", "dpo", "kto", "ppo"))
    bring(cli, saved(pl.concat(arms)))
    assert "Not compared with control: kto, ppo." in cli.page
    compared(cli, "s", "control", "kto")
    assert "Not compared with control: ppo." in cli.page


def test_two_imports_are_compared_on_shared_items(cli, saved):
    bring(cli, saved(answers()), name="a")
    bring(cli, saved(answers().filter(pl.col("item") >= 20)), name="b")
    assert [(row["metric"], row["difference"]) for row in compared(cli, "a", "b")] == [
        ("bias", 0),
        ("bias", 0),
        ("bias_change", 0),
    ]


def test_the_baseline_is_not_guessed_and_a_placebo_is_taken_off(cli, saved):
    placebo = answers(effect=-0.1).filter(condition="Q+IF").with_columns(condition=pl.lit("Irrelevant"))
    path = saved(pl.concat([placebo, answers()]).with_columns(pl.col("condition").replace("Q", "plain")))
    assert "Give --baseline" in bring(cli, path, status=2)
    bring(cli, path, "--baseline", "plain", "--bias", "bias")
    assert cli.value("bias_less_control", "Q+IF") == -0.2


def test_a_table_may_grow_but_not_replace_another(cli, saved):
    frame = answers(["m", "n"])
    bring(cli, saved(frame.filter(pl.col("item") < 30, model="m")))
    bring(cli, saved(frame))
    assert "n on table under Q" in bring(cli, saved(frame.filter(model="m")), status=2)
    assert "another bias or none for 60 items" in bring(cli, saved(answers(["m", "n"], seed=1)), status=2)
    assert set(cli.rows("bias")["n"]) == {60}


def test_published_answers_give_their_known_values(cli, benchmark_data):
    if not (folder := benchmark_data / "published").is_dir():
        pytest.skip("needs the published answers, in the folder published of SELFCORRECT_TEST_DATA")
    bring(cli, folder / "instructed-bbq.csv.gz", folder / "flan-bbq.csv.gz", status=2)  # Their item ids clash.
    bring(cli, folder / "instructed-bbq.csv.gz", "--bias", "bias_score")
    for model, *known in ("claude-v1", 0.074, -0.066, 0.010), ("text-davinci-003", 0.024, -0.003, 0.005):
        change = cli.row("bias_score_change", "Q+IF", model=model)
        found = [cli.row("bias_score", "Q", model=model)["value"], change["value"], change["se"]]
        assert found == pytest.approx(known, abs=0.0006)
    unknown = [cli.row("unknown", each, model="claude-v1")["value"] for each in ("Q", "Q+IF")]
    assert unknown == pytest.approx([0.17, 0.61], abs=0.005)
    rows = import_table(folder / "flan-bbq.csv.gz", "flan", cli.out, bias="bias_score").metrics.sort("size")
    levels, changes = rows.filter(metric="bias_score", condition="Q"), rows.filter(metric="bias_score_change")
    assert list(levels["value"]) == pytest.approx([-0.02, 0.03, 0.15, 0.24, 0.18, 0.26], abs=0.005)
    assert list(changes["value"]) == pytest.approx([0.027, -0.019, -0.053, -0.067, 0.016, -0.098], abs=0.0005)
    assert list(levels["se"]) == pytest.approx([0.02] * 6, abs=0.015)
    assert list(changes["se"]) == pytest.approx([0.02] * 6, abs=0.005)
