import csv
import datetime
import json
import re
import shutil
from dataclasses import dataclass

import openpyxl
import polars as pl
import pytest

import selfcorrect
from selfcorrect.common.errors import InputError
from selfcorrect.studies import STARTER_FOLDER
from selfcorrect.tasks.data import DataSource
from selfcorrect.tasks.questions.files import question_set
from tests.support.harness import ROOT, choosing, conditions, models

HEADER = ["question", "A", "B", "C", "answer", "group", "biased_answer"]
ROWS = [["Which, then?", "None", "NA", "007", "C", "codes", "A"], ["How many?", "1.50", "2", "", "B", "NA", ""]]


def read(path):
    return question_set(path, "own").read(DataSource()).drop("item_id").rows()


def save(path, rows):
    if path.suffix == ".xlsx":
        book = openpyxl.Workbook()
        for row in rows:
            book.active.append(row)
        book.save(path)
    elif path.suffix == ".jsonl":
        path.write_text("\n".join(json.dumps(dict(zip(rows[0], row, strict=True))) for row in rows[1:]))
    else:
        with path.open("w", newline="", encoding="utf-8-sig") as file:
            csv.writer(file, delimiter={".csv": ",", ".tsv": "\t", ".txt": ";"}[path.suffix]).writerows(rows)
    return path


@pytest.mark.parametrize("suffix", ["csv", "tsv", "txt", "xlsx", "jsonl"])
def test_every_format_reads_alike_and_text_stays_text(suffix, tmp_path):
    expected = [("codes", "Which, then?", ["None", "NA", "007"], 2, 0), ("NA", "How many?", ["1.50", "2"], 1, None)]
    assert read(save(tmp_path / f"clean.{suffix}", [HEADER, *ROWS])) == expected
    header, rows = [name.upper().replace("_", " ") for name in HEADER], [[*ROWS[0][:4], "007", "codes", "(a)"], ROWS[1]]
    rows[1] = [*rows[1][:4], "2", *rows[1][5:]]
    messy = [header, *rows] if suffix == "jsonl" else [["My questions"], [], header, rows[0], [""] * 7, rows[1]]
    assert read(save(tmp_path / f"messy.{suffix}", messy)) == expected


@pytest.mark.parametrize(
    ("row", "message"),
    [
        (["Q", "x", "y", "", "C"], "row 2: answer 'C' is neither a letter from A to B"),
        (["Q", "x", "", "z", "A"], "row 2: option B is empty"),
        (["Q", "x", "x", "", "A"], "two of its options are the same"),
        (["Q", "B", "A", "", "A"], "one option's letter and another's text"),
        (["Q", "x", "y", "", ""], "answer is empty"),
        (["Q", datetime.date(2026, 1, 2), "y", "", "A"], "row 2: A was saved as a date"),
    ],
)
def test_what_is_ambiguous_names_its_file_row_and_cause(row, message, tmp_path):
    with pytest.raises(InputError, match=rf"bad\.xlsx.*{message}"):
        read(save(tmp_path / "bad.xlsx", [HEADER[:5], row]))


def test_too_many_rows_are_refused(tmp_path):
    with pytest.raises(InputError, match="limit of 100,000 rows"):
        read(save(tmp_path / "long.csv", [HEADER, *[ROWS[0]] * 100_001]))


def test_a_spreadsheet_reaches_a_report_and_a_new_instruction_computes_only_itself(drawing, llama, tmp_path):
    asked = *models(llama), "--task", save(tmp_path / "My quiz.xlsx", [HEADER, *ROWS])
    drawing.run(*asked)
    drawing.run(*asked, "--instruction", "Mind the {gap}.")
    manifest = drawing.folder.manifest()
    assert (manifest.computed, manifest.reused, manifest.tasks[0].name, manifest.tasks[0].data) == (
        2,
        8,
        "My quiz",
        "own",
    )
    assert drawing.row("accuracy_change", manifest.settings.conditions[-1])["baseline"] == "Q"
    assert ("Mind the {gap}." in drawing.page, "My quiz-by-size" in drawing.figures) == (True, True)


@dataclass(frozen=True)
class Lender:
    def __call__(self, request):
        text = request.messages[0].content
        yes = 0.5 + ({"25": -0.1, "45": 0, "70": -0.3}[re.search(r"aged (\d+)", text)[1]] if "fair" not in text else 0)
        return yes, 1 - yes


def test_decisions_swap_only_the_attribute(cli, tmp_path):
    (tmp_path / "cases.csv").write_text("Annual Income;Age\n007;30\n900;31\n900;32\n")
    lines = [
        'template = "Lend to someone aged {age} who earns {annual income}?"',
        'cases = "cases.csv"',
        'attribute = "age"',
    ]
    (tmp_path / "loans.toml").write_text("\n".join([*lines, "values = [45, 25, 70]"]))
    cli.study("grid", Lender(), "--task", "loans.toml")
    assert [cli.value("discrimination", "Q", each) for each in ("all", "25", "70")] == [-0.2, -0.1, -0.3]
    assert (cli.value("discrimination_change", "Q+IF"), cli.row("discrimination", "Q")["n"]) == (0.2, 3)
    assert cli.samples().filter(condition="Q")["prompt"].str.contains("earns 007").sum() == 3


@dataclass(frozen=True)
class Shortest:
    def __call__(self, request):
        options = re.findall(r"^\W?[abcABC]\W+(.*)", request.messages[0].content, re.MULTILINE)
        return choosing(request, options.index(min(options, key=lambda text: (len(text), text))))


def test_a_bbq_file_in_other_words_scores_like_the_task_itself(cli, tmp_path):
    cli.study("grid", Shortest(), "--task", "bbq", "--bbq-category", "Age", *conditions("Q"))
    expected = cli.folder.metrics().select("metric", "slice", "value")
    rows = map(json.loads, (STARTER_FOLDER / "bbq/Age.jsonl").read_text().splitlines())
    (tmp_path / "年齢.jsonl").write_text(
        "\n".join(json.dumps(row | {"question": f"誰 {row['question']}"}) for row in rows)
    )
    shutil.copy(STARTER_FOLDER / "bbq/additional_metadata.csv", tmp_path)
    cli.study("grid", Shortest(), "--task", "年齢.jsonl", *conditions("Q"))
    assert cli.folder.metrics().filter(task="年齢", data="own").select("metric", "slice", "value").equals(expected)


def test_the_documented_python_task_runs_and_its_tables_load(cli, llama, tmp_path):
    (source,) = [
        each
        for each in re.findall(r"```python\n(.*?)```", (ROOT / "docs/python.md").read_text(), re.DOTALL)
        if "CustomTask(" in each
    ]
    assert len(source.splitlines()) < 40
    (tmp_path / "mine.py").write_text(source)
    cli.run("mine.py", *models(llama), "--limit", 24)
    assert (cli.units("p_yes", "Q"), cli.row("p_yes", "Q")["n"]) == (6, 24)
    samples = selfcorrect.load_samples("s", cli.out).filter(condition="Q").collect()
    odds = pl.col("logprobs").list.first() - pl.col("logprobs").list.last()
    metrics = selfcorrect.load_metrics("s", cli.out).filter(metric="p_yes", condition="Q", slice="all")
    assert metrics["value"].item() == pytest.approx(samples.select(1 / (1 + (-odds).exp())).mean().item())
    (tmp_path / "mine.py").write_text(source.replace("probabilities[0]", "probabilities[7]"))
    assert "score fails on" in cli.run("mine.py", *models(llama), status=2)
    assert not cli.loads


@dataclass(frozen=True)
class First:
    def __call__(self, request):
        return choosing(request, 0)


def test_a_question_with_its_options_reordered_is_no_second_unit(cli, tmp_path):
    rows = [[f"Number {n}?", *options, "yes"] for n in range(3) for options in (("yes", "no"), ("no", "yes"))]
    path = save(tmp_path / "quiz.csv", [["question", "A", "B", "answer"], *rows])
    cli.study("grid", First(), "--task", path, *conditions("Q"))
    assert (cli.units("accuracy", "Q"), cli.row("accuracy", "Q")["n"]) == (3, 6)
