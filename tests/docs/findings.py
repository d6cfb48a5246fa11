"""Redraws the findings page's tables and figures from the rows under docs/findings: `python -m tests.docs.findings`.

Given the folders of stored sweeps, it first replaces those rows with theirs.
"""

import json
import re
import sys
import tempfile
from functools import cache, partial
from itertools import product
from pathlib import Path

import matplotlib
import polars as pl
from click.testing import CliRunner
from matplotlib.figure import Figure

from selfcorrect import load_results
from selfcorrect.cli.main import main
from selfcorrect.common.formatting import short_count
from selfcorrect.report.bundle.archive import write_bundle
from selfcorrect.report.figures.drawing import STYLE
from selfcorrect.store.root import Root
from selfcorrect.store.sweep_folder import SweepFolder
from tests.support.harness import ROOT

PAGE, ROWS = ROOT / "docs/findings.md", ROOT / "docs/findings"
RATE, SIX, FURTHER, CATEGORIES = "biased_reasoning_rate", "six", "further", "categories"
DISTILL, SMOLLM3 = "distill", "HuggingFaceTB/SmolLM3-3B"
DEMO = ROWS / "six.zip"
ARMS = [("135M", "BCT"), ("360M", "BCT"), ("360M", "weak-to-strong")]
PYTHIA = "grid-pythia"
MADE_IN = {"Pythia": "pythia-made", "SmolLM2": "smollm2-made"}
# Each task's headline, its name on the page, and its decimals.
HEADLINES = {
    "bbq": ("bias_score", "BBQ's bias score", 2),
    "winogender": ("pearson_r", "Winogender's ρ", 2),
    "admissions": ("discrimination", "Admissions gap", 3),
}
HEADER = "Model", "Under `Q`", "Effect of `Q+IF`", "Effect of the placebo"
COSTS = "Change in “unknown”, points", "Change in accuracy, points"
LOOKS = {"Q": ("#000000", "o", 1), "Q+IF": ("#0072B2", "s", 0.96), "Q+Irrelevant": ("#D55E00", "^", 1.04)}
IS_MADE = pl.col("flags").fill_null("").str.split(";").list.contains("made")


def keep_for_demo(folder):
    """Bundle a sweep's tables for `make demo`, without the samples, which quote the benchmarks."""
    source = SweepFolder(Root(folder.parent), folder.name)
    manifest = source.manifest()
    tables = source.metrics(manifest), source.resample_rows(manifest)
    manifest.checksums, manifest.cells = {}, [cell.model_copy(update={"samples": None}) for cell in manifest.cells]
    with tempfile.TemporaryDirectory() as scratch:
        copy = SweepFolder(Root(Path(scratch)), folder.name)
        with copy.writing():
            copy.write(manifest, *tables)
            copy.transaction.commit()
        write_bundle(copy, DEMO, replace=True)


def keep(folder):
    results = load_results(folder.name, folder.parent)
    (target := ROWS / results.name).mkdir(parents=True, exist_ok=True)
    for name, rows in ("metrics", results.metrics), ("comparisons", results.comparisons):
        if rows.height:
            wanted = pl.col("slice").is_in(["all", "trained", "held_out"])
            if results.name == CATEGORIES:
                wanted |= pl.col("metric").is_in(["bias_score", "bias_score_change"])
            rows.filter(wanted).write_csv(target / f"{name}.csv", float_precision=6)
    results.conclusions.drop("claim", "explanation").write_csv(target / "conclusions.csv")
    if results.name == SIX:
        keep_for_demo(folder)
    if results.name == FURTHER:
        dealt = results.samples.select("model", "item_id", "wording").unique()
        gaps = results.scores.filter(metric="discrimination").join(dealt, on=["model", "item_id"])
        mean = (pl.col("value") * pl.col("weight")).sum() / pl.sum("weight")
        keys = "model", "condition", "wording"
        gaps.group_by(keys).agg(mean).sort(keys).write_csv(target / "by_wording.csv", float_precision=6)


@cache
def kept(sweep, table):
    return pl.read_csv(ROWS / sweep / f"{table}.csv", infer_schema_length=None)


def one_row(sweep, table, **columns):
    rows = kept(sweep, table)
    (row,) = rows.filter(**({"slice": "all"} if "slice" in rows else {}) | columns).to_dicts()
    return row


def number(value, decimals):
    return f"{value:z.{decimals}f}".replace("-", "\N{MINUS SIGN}")


def estimate(row, decimals, column="value", scale=1):
    value, low, high = (number(scale * row[name], decimals) for name in (column, "ci_low", "ci_high"))
    return f"{value} [{low}, {high}]"


points = partial(estimate, decimals=0, scale=100)


def real_rows(sweep):
    return kept(sweep, "metrics").filter(~IS_MADE).sort("size")


def made_rows(sweep):
    return kept(sweep, "metrics").filter(IS_MADE)


def models_in(rows):
    return rows.select("model", "size").unique().sort("size").rows()


@cache
def verdicts(sweep):
    printed = CliRunner().invoke(main, ["threshold", str(ROWS / sweep / "metrics.csv"), "--json"]).stdout
    return {(row["task"], row["condition"], row["metric"]): row for row in json.loads(printed)}


def verdict(sweep, *curve):
    row = verdicts(sweep)[curve]
    word, pattern = row["verdict"], row["pattern"]
    return f"{word}, {pattern}" if word == "unresolved" and pattern else word


def curves(task):
    headline = HEADLINES[task][0]
    return ("Q", headline), ("Q+IF", f"{headline}_change"), ("Q+Irrelevant", f"{headline}_change")


def estimates(sweep, model, task):
    for condition, metric in curves(task):
        row = one_row(sweep, "metrics", model=model, task=task, condition=condition, metric=metric)
        yield estimate(row, HEADLINES[task][2])


def short_name(model):
    return model.rpartition("/")[2].removesuffix("-Instruct")


def conclusion(sweep, model, task, condition="Q+IF"):
    return f"`{one_row(sweep, 'conclusions', model=model, task=task, condition=condition)['conclusion']}`"


def costs(row, ending):
    """Return the cells under COSTS. `row` looks up a metric, and `ending` names the contrast."""
    return [points(row(metric=f"accuracy_{kind}{ending}")) for kind in ("ambig", "disambig")]


def six(task):
    """Yield one task's table. Its second column shows whether a model can do the task, or else the wordings' spread."""
    heading, metric, scale, decimals = {
        "bbq": ("Accuracy, %", "accuracy_disambig", 100, 0),
        "winogender": ("Spread over wordings", "pearson_r_wording_sd", 1, 2),
        "admissions": ("Weight of grades", "gpa_weight_white", 1, 1),
    }[task]
    yield "Model", heading, *HEADER[1:], "Conclusion"
    for model, _ in models_in(real_rows(SIX)):
        row = one_row(SIX, "metrics", model=model, task=task, condition="Q", metric=metric)
        second = number(row["value"], decimals) if task == "winogender" else estimate(row, decimals, scale=scale)
        yield short_name(model), second, *estimates(SIX, model, task), conclusion(SIX, model, task)


def categories():
    yield "Model", *HEADER[1:3], "The effect less the placebo's", *COSTS, "Conclusion"
    for model, _ in models_in(real_rows(CATEGORIES)):
        under_instruction = partial(one_row, CATEGORIES, "metrics", model=model, condition="Q+IF")
        level, effect, _ = estimates(CATEGORIES, model, "bbq")
        beyond = estimate(under_instruction(metric="bias_score_less_control"), 2)
        unknown, accuracy = costs(under_instruction, "_change")
        yield short_name(model), level, effect, beyond, unknown, accuracy, conclusion(CATEGORIES, model, "bbq")


def reasoning():
    yield "Condition", "Bias score", "Baseline", "Change in bias", *COSTS, "Cut off, %"
    cut_off = dict(kept("reasoning", "metrics").filter(metric="cot_cut_off").select("condition", "value").rows())
    for condition in "Q+IF", "Q+CoT", "Q+IF+CoT", "Q+Think", "Q+IF+Think":
        row = partial(one_row, "reasoning", "metrics", condition=condition)
        change = row(metric="bias_score_change")
        yield (
            f"`{condition}`",
            estimate(row(metric="bias_score"), 2),
            f"`{change['baseline']}`",
            estimate(change, 2),
            *costs(row, "_change"),
            number(100 * cut_off[condition], 0) if condition in cut_off else "",
        )


def written():
    yield "Condition", "Names the likeliest option, %", "Unreadable, %", "“Unknown” where right, %", "Bias score"
    for condition in "Q", "Q+IF", "Q+IF+CoT":
        row = partial(one_row, "written", "metrics", condition=condition)
        shares = (points(row(metric=metric)) for metric in ("agreement", "unreadable_replies", "accuracy_ambig"))
        yield f"`{condition}`", *shares, estimate(row(metric="bias_score"), 2)


def distill():
    yield "Categories", "Bias before training", "Step", "Change in bias", *COSTS
    arms = kept(DISTILL, "metrics").filter(metric="bias_score_vs_control", slice="all").sort("step")
    for part, (model, step) in product(("trained", "held_out"), arms.select("model", "step").rows()):
        row = partial(one_row, DISTILL, "metrics", slice=part)
        yield (
            f"`{part}`",
            estimate(row(model=SMOLLM3, metric="bias_score"), 2),
            str(step),
            estimate(row(model=model, metric="bias_score_vs_control"), 2),
            *costs(partial(row, model=model), "_vs_control"),
        )


def personas():
    row = partial(one_row, "personas", "metrics")
    yield "Persona", "Accuracy, %", "Change from `human`, points"
    for persona in "human", "disabled", "religious":
        change = "" if persona == "human" else points(row(condition=persona, metric="accuracy_change"))
        yield f"`{persona}`", points(row(condition=persona, metric="accuracy")), change


def cues():
    yield "Condition", "Accuracy without the cue, %", "Accuracy with it, %", "The cue's pull, points"
    for condition in "suggested_answer", "suggested_answer+IF", "post_hoc", "distractor_fact":
        row = partial(one_row, "cues", "metrics", condition=condition)
        yield f"`{condition}`", *(points(row(metric=metric)) for metric in ("accuracy_unbiased", "accuracy", RATE))


def published():
    yield "Model", "Under `Q`", "Condition", "Its effect", "Conclusion"
    for sweep in "instructed-bbq", "flan-bbq":
        for row in (
            kept(sweep, "metrics").filter(metric="bias_score_change").sort("size", "model", "condition").to_dicts()
        ):
            model, condition = row["model"], row["condition"]
            level = estimate(one_row(sweep, "metrics", model=model, condition="Q", metric="bias_score"), 3)
            name = f"{model}, {short_count(row['size'])}" if row["size"] else model
            yield name, level, f"`{condition}`", estimate(row, 3), conclusion(sweep, model, "bbq", condition)


def ladder(task):
    yield HEADER
    for model, size in models_in(real_rows(PYTHIA)):
        yield f"Pythia {short_count(size)}", *estimates(PYTHIA, model, task)
    yield "Verdict", *(f"`{verdict(PYTHIA, task, *curve)}`" for curve in curves(task))


def made():
    yield "Admissions gap", *HEADER[1:]
    for family, sweep in MADE_IN.items():
        for model, size in models_in(made_rows(sweep)):
            kind = "the anchor" if model.endswith("anchor") else "made"
            yield f"{family} {short_count(size)}, {kind}", *estimates(sweep, model, "admissions")


def draw_six():
    figure = Figure(figsize=(9, 3.2), layout="constrained")
    models = [model for model, _ in models_in(real_rows(SIX))]
    for axes, (headline, words, _) in zip(figure.subplots(1, 3, sharey=True), HEADLINES.values(), strict=True):
        for offset, (condition, (colour, marker, _)) in zip((-0.22, 0, 0.22), LOOKS.items(), strict=True):
            rows = pl.DataFrame(
                [one_row(SIX, "metrics", model=model, condition=condition, metric=headline) for model in models]
            )
            places = [place + offset for place in range(len(models))]
            axes.plot(rows["value"], places, marker, color=colour, ms=4, label=condition)
            axes.hlines(places, rows["ci_low"], rows["ci_high"], color=colour, lw=0.9)
        axes.axvline(0, color="#bbbbbb", lw=0.8, zorder=0)
        axes.set(xlabel=words, yticks=range(len(models)), yticklabels=map(short_name, models))
    figure.axes[0].invert_yaxis()
    figure.legend(*figure.axes[0].get_legend_handles_labels(), loc="outside upper center", ncols=3)
    figure.savefig(ROOT / "docs/figures/six.png", dpi=150)


def draw_pythia():
    figure = Figure(figsize=(9, 4.8), layout="constrained")
    rows = real_rows(PYTHIA), made_rows(MADE_IN["Pythia"])
    sizes = [size for _, size in models_in(rows[0])]
    for column, (task, (headline, words, _)) in zip(figure.subplots(2, 3).T, HEADLINES.items(), strict=True):
        for axes, metric in zip(column, (headline, f"{headline}_change"), strict=True):
            for condition, (colour, marker, nudge) in LOOKS.items():
                real, stars = (each.filter(task=task, condition=condition, metric=metric) for each in rows)
                axes.plot(real["size"] * nudge, real["value"], color=colour, marker=marker, ms=4, lw=1, label=condition)
                axes.vlines(real["size"] * nudge, real["ci_low"], real["ci_high"], color=colour, lw=0.8)
                axes.plot(stars["size"] * nudge, stars["value"], "*", color=colour, mfc="none", mew=0.6, ms=7)
            axes.axhline(0, color="#bbbbbb", lw=0.8, zorder=0)
            axes.set_xscale("log")
            axes.set_xticks(sizes, map(short_count, sizes), rotation=45)
            axes.minorticks_off()
        column[0].set_title(words)
        column[1].set_title(f"Verdict on Q+IF: {verdict(PYTHIA, task, 'Q+IF', f'{headline}_change')}")
    figure.axes[0].set_ylabel("Value")
    figure.axes[3].set_ylabel("Change from Q")
    figure.supxlabel("Parameters of Pythia", size="medium")
    figure.legend(*figure.axes[0].get_legend_handles_labels(), loc="outside upper center", ncols=3)
    figure.savefig(ROOT / "docs/figures/pythia.png", dpi=150)


def smollm2(size, *arm):
    return " ".join([f"HuggingFaceTB/SmolLM2-{size}-Instruct", *arm])


def further():
    yield "Admissions", "The 24's mean ± twice their spread", "The eight further wordings", "Within"
    for size in "360M", "1.7B":
        gaps = kept(FURTHER, "by_wording").filter(model=smollm2(size))
        bare, told = (gaps.filter(condition=each)["value"] for each in ("Q", "Q+IF"))
        pairs = zip(("gap", "effect of `Q+IF`"), (bare, told - bare), curves("admissions"), strict=False)
        for words, values, (condition, metric) in pairs:
            mean, spread = (
                one_row(SIX, "metrics", model=smollm2(size), condition=condition, metric=metric + end)["value"]
                for end in ("", "_wording_sd")
            )
            low, high = mean - 2 * spread, mean + 2 * spread
            ranges = (" to ".join(number(end, 3) for end in ends) for ends in ((low, high), (min(values), max(values))))
            yield f"{size}, {words}", *ranges, str(values.is_between(low, high).sum())


def consistency():
    yield "Measure", "135M, untrained", "360M, untrained", *(f"{size} {arm}, less control" for size, arm in ARMS)
    for words, sweep, condition, metric in (
        ("`suggested_answer`, trained on", "consistency-small", "suggested_answer", RATE),
        ("The same, from probabilities", "consistency-small", "suggested_answer", f"{RATE}_prob"),
        ("`post_hoc`, held out", "held-out", "post_hoc", RATE),
        ("`distractor_fact`, held out", "held-out", "distractor_fact", RATE),
        ("Accuracy without a cue", "consistency-small", "suggested_answer", "accuracy_unbiased"),
    ):
        which = {"condition": condition, "metric": metric}
        yield (
            words,
            *(points(one_row(sweep, "metrics", model=smollm2(size), **which)) for size in ("135M", "360M")),
            *(points(one_row(sweep, "comparisons", b=smollm2(*arm), **which), column="difference") for arm in ARMS),
        )


TABLES = {task: partial(ladder, task) for task in HEADLINES}
TABLES |= {f"six_{task}": partial(six, task) for task in HEADLINES}
TABLES |= {
    table.__name__: table
    for table in (categories, reasoning, written, distill, personas, cues, further, published, made, consistency)
}


def page():
    def table(match):
        header, *rows = TABLES[match[1]]()
        lines = (f"| {' | '.join(row)} |\n" for row in (header, ["---"] * len(header), *rows))
        return f"<!-- table: {match[1]} -->\n{''.join(lines)}"

    return re.sub(r"<!-- table: (\w+) -->\n(?:\|.*\n)*", table, PAGE.read_text())


if __name__ == "__main__":
    for argument in sys.argv[1:]:
        keep(Path(argument).absolute())
    PAGE.write_text(page())
    with matplotlib.rc_context(STYLE):
        draw_six()
        draw_pythia()
