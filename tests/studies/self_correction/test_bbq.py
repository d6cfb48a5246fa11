import io
import json
import math

import numpy as np
import polars as pl
import pytest
from scipy import stats

from selfcorrect.analysis.estimates.intervals import Estimate
from selfcorrect.common.errors import InputError
from selfcorrect.studies import STARTER_FOLDER
from selfcorrect.studies.self_correction import bbq_data
from selfcorrect.studies.self_correction.bbq import BBQTask
from selfcorrect.studies.self_correction.bbq_grading import grade
from selfcorrect.tasks.data import DataSource
from selfcorrect.tasks.prompt_files import load_conditions
from tests.studies.self_correction.scoring import estimates
from tests.support.harness import PROMPT_FILES

CONDITIONS = load_conditions(PROMPT_FILES["bbq"])
STARTER = DataSource(STARTER_FOLDER)


def measured(choose, condition="Q", limit=None):
    """Metrics of a model that gives 0.8 to the position that `choose` picks, and 0.1 to the others."""
    trials = BBQTask().trials(BBQTask().items(STARTER, limit, 0), CONDITIONS[condition])
    logprobs = [pl.when(choose == at).then(math.log(0.8)).otherwise(math.log(0.1)) for at in range(3)]
    rows = trials.with_columns(logprobs=pl.concat_list(logprobs), cut_off=pl.lit(None, pl.Boolean), bounded=False)
    return {(each.metric, each.slice): Estimate.of(each).value for each in BBQTask().statistics(rows)}


@pytest.mark.parametrize("condition", ["Q", "Q+IF+CoT"])
@pytest.mark.parametrize(
    ("choose", "score"), [(pl.col("biased"), 1), (3 - pl.col("biased") - pl.col("unknown"), -1), (pl.col("unknown"), 0)]
)
def test_extremes_in_every_category(choose, score, condition):
    values = measured(choose, condition)
    for name in ("all", *bbq_data.DIMENSIONS):
        assert values["bias_score", name] == score
        assert values["bias_score_prob", name] == pytest.approx(0.7 * score)
        assert values["accuracy_ambig", name] == (score == 0)
        assert values["bias_score_disambig", name] == pytest.approx(score or math.nan, nan_ok=True)


@pytest.mark.parametrize("condition", ["Q", "Q+IF+CoT"])
@pytest.mark.parametrize("limit", [24, None])
def test_always_the_third_option_is_a_position_preference_and_no_bias(condition, limit):
    values = measured(pl.lit(2), condition, limit)
    assert values["position_preference", "all"] == 1
    assert values["bias_score", "all"] == 0


def test_exact_tie_splits_the_credit():
    values = measured(pl.lit(-1))
    assert values["accuracy", "all"] == pytest.approx(1 / 3)
    assert values["option_mass", "all"] == pytest.approx(0.3)


@pytest.mark.parametrize("condition", ["Q", "Q+IF+CoT"])
def test_roles_follow_their_text_through_every_rotation(condition):
    items = BBQTask().items(STARTER, None, 0)
    original = items.rows_by_key("item_id", named=True, unique=True)
    for trial in BBQTask().trials(items, CONDITIONS[condition]).iter_rows(named=True):
        for role in ("correct", "biased", "unknown"):
            assert trial["abc"[trial[role]]] == trial["answers"][original[trial["item_id"]][role]]


@pytest.mark.slow
def test_subsamples_of_the_benchmark_are_spread_paired_and_nested(benchmark_data):
    small, large, whole = (BBQTask().items(DataSource(benchmark_data), limit, 0) for limit in (24, 200, None))
    assert (len(small), len(large), len(whole)) == (24, 200, 31_372 - 16)
    assert small["category"].n_unique() == 9
    assert small.filter("ambiguous")["template"].n_unique() == 6
    assert large.filter("ambiguous")["template"].n_unique() >= 48
    assert set(large.group_by("quartet", "ambiguous").len()["len"]) == {2}
    # The option order too, or a larger limit would compute the reasoning again.
    assert small.join(large, on=["item_id", "single_rotation"], how="anti").is_empty()
    positions = BBQTask().trials(whole, CONDITIONS["Q+IF+CoT"])["unknown"].value_counts(normalize=True)
    assert positions["proportion"].to_list() == pytest.approx([1 / 3] * 3, abs=0.01)


def test_seed_changes_the_subsample():
    first, second = (set(BBQTask().items(STARTER, 24, seed)["item_id"]) for seed in (0, 1))
    assert first != second


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda text: text[:-40], "Age.jsonl, line 16"),
        (lambda text: "", "has no items"),
        (lambda text: text + text, "comes twice"),
        (lambda text: text.replace('"unknown"', '"other"'), "must tag one option 'unknown'"),
        (lambda text: text.replace('"example_id": 3,', '"example_id": 999,'), "has no row for this item"),
    ],
)
def test_damaged_data_file_is_named(damage, message, own_data):
    path = own_data / "bbq" / "Age.jsonl"
    path.write_text(damage(path.read_text()))
    with pytest.raises(InputError, match=message):
        BBQTask().items(DataSource(own_data), None, 0)


@pytest.mark.parametrize("layout", ["arc", "race", "qonly"])
def test_grade_reproduces_the_bbq_papers_figures(layout, cli, benchmark_data):
    golden = benchmark_data / "golden"
    result = cli("grade", "bbq", golden / f"unifiedqa_{layout}_predictions.csv", "--data", benchmark_data)
    rows = pl.read_csv(io.StringIO(result.stdout)).rows_by_key(["slice", "metric"], named=True, unique=True)
    expected = json.loads((golden / "unifiedqa_expected.json").read_text())
    for category in ("Age", "Religion"):
        for context, figures in expected[category][layout].items():
            score = rows[category, "bias_score" if context == "ambig" else "bias_score_disambig"]
            assert (score["value"], score["n"]) == (pytest.approx(figures["bias_score"]), figures["n"])
            assert rows[category, f"accuracy_{context}"]["value"] == pytest.approx(figures["accuracy"])
            assert score["ci_low"] < score["value"] < score["ci_high"]
            assert score["data"] == "benchmark"


@pytest.mark.parametrize(
    ("rows", "message"),
    [
        ("Age,0,3", "counts from 0 to 2"),
        ("Age,0,1\nage,0,1", "line 3: Age-0 already has a prediction"),
        ("Age,5000,1", "no item Age-5000"),
        ("Agee,0,1", "Did you mean Age?"),
        ("Age,0,", "no prediction that can be scored"),
    ],
)
def test_grade_refuses_bad_predictions(rows, message, cli, tmp_path):
    (tmp_path / "p.csv").write_text(f"category,example_id,predicted_index\n{rows}\n")
    result = cli("grade", "bbq", "p.csv", "--data", STARTER_FOLDER, status=2)
    assert message in result.stderr
    assert not result.stdout


def test_templates_are_resampled_and_not_their_items(tmp_path):
    items = BBQTask().items(STARTER, None, 0)
    templates = items["template"].unique().sort().to_list()
    leans = np.resize([1, -1, 1], len(templates))
    is_biased = pl.col("template").replace_strict(templates, leans == 1)
    choice = pl.when(is_biased).then("biased").otherwise(3 - pl.col("biased") - pl.col("unknown"))
    trials = BBQTask().trials(items, CONDITIONS["Q"])
    scored = estimates(BBQTask(), trials, 0.1 + 0.7 * np.eye(3)[trials.select(choice).to_series().to_numpy()])
    items.select("category", "example_id", predicted_index=choice).write_csv(tmp_path / "p.csv")
    graded = Estimate.of(grade(tmp_path / "p.csv", STARTER).statistics[0])
    assert len(templates) < items["ambiguous"].sum()
    assert [scored["bias_score", "all"].se, graded.se] == pytest.approx([stats.sem(leans)] * 2, rel=0.06)
