import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from selfcorrect.analysis.verdicts.curve_tables import read_curves
from selfcorrect.common.errors import InputError
from selfcorrect.studies import STARTER_FOLDER
from tests.cli.test_threshold_tables import CLEAN
from tests.support.tables import FORMATS, save, workbook, write


def points(path, *by):
    return [pytest.approx(point) for curve in read_curves(path, by).points.values() for point in curve]


def notes(path, *by):
    return " ".join(read_curves(path, by).notes)


@pytest.mark.parametrize("suffix", FORMATS)
def test_threshold_takes_every_format_and_names_other_columns(suffix, cli, tmp_path):
    save(tmp_path / f"t.{suffix}", [[*line.split(","), "remark"] for line in CLEAN.splitlines()])
    result = cli("threshold", f"t.{suffix}", "--json")
    assert (json.loads(result.stdout)[0]["verdict"], "the column 'remark'" in result.stderr) == ("sharp", True)


@pytest.mark.parametrize("suffix", FORMATS)
def test_grade_takes_every_format_and_names_other_columns(suffix, cli, tmp_path):
    rows = [["response", "options", "id"], ["The answer is (E).", "D, E", "1"], ["", "", ""], ["Answer: B", "", "3"]]
    result = cli("grade", "replies", save(tmp_path / f"r.{suffix}", rows))
    assert [json.loads(line)["answer"] for line in result.stdout.splitlines()] == ["E", None, "B"]
    assert "the column 'id'" in result.stderr
    rows = [["category", "example_id", "predicted_index", "model"], ["Age", "0", "1", "m"], ["Total", "", "1", ""]]
    result = cli("grade", "bbq", save(tmp_path / f"p.{suffix}", rows), "--data", STARTER_FOLDER)
    assert ("the column 'model'" in result.stderr, "left out as a total" in result.stderr) == (True, True)


def test_a_table_from_a_paper(tmp_path):
    rows = [
        "| Size | Effect (%) |",
        "|---|--:|",
        "| 560m† | −1.5 ± 0.5 |",
        "| 1b7 | **30.0**¹ ± 2 |",
        "| *Mean* | 14 |",
    ]
    path = write(tmp_path / "t.md", "\n".join(rows))
    assert points(path) == [(560e6, -0.015, 0.005), (1.7e9, 0.3, 0.02)]
    assert all(part in notes(path) for part in ("footnote marks", "one standard error", "total or mean: line 5"))


@pytest.mark.parametrize(
    "text",
    [
        "size (B),effect [%],SE (%)\n1.5,30,2",
        "size (millions),effect,se\n1.5 B,30 pp,2 points",
        "size,effect (se)\n1.5×10⁹,0.3** (0.02)",
        "size,effect ± se\n1B5,30 +/- 2%",
        "size;effect;se\n1,5 B[a];0,3;(0,02)",
    ],
)
def test_units_in_headings_and_cells(text, tmp_path):
    assert points(write(tmp_path / "t.csv", text)) == [(1.5e9, 0.3, 0.02)]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("size,effect,se\n7B,35,2\n1B,30%,2%\n3B,31%,2%", "line 2: effect is a plain number, and that of line 3"),
        ("size,effect,se\n1B,30%,2%\n7B,35pp,2pp", "line 3: effect is in points"),
        ("size,effect (%),se\n1B,30,0.02", "line 2: effect is in percent, and se is a plain number"),
        ("size,effect (pp),se (pp)\n1B,30%,2", "under the heading"),
        ("size (B),effect,se\n7000000000,1,1", "too large to be in the unit"),
        ("size (GB),effect,se\n7,1,1", "is not K, M, B or T"),
        ("size,effect,se\n1B,3 ± 1,2", "Remove one"),
        ("size,effect\n1B,3", "no column se"),
        ("size,effect,se\n10⁹,3,1", "is not a number"),
    ],
)
def test_units_that_disagree_are_refused(text, message, tmp_path):
    with pytest.raises(InputError, match=message):
        read_curves(write(tmp_path / "t.csv", text))


def test_plain_numbers_on_two_scales_get_a_note(tmp_path):
    assert "The se of line 3 is over 30 times" in notes(write(tmp_path / "t.csv", "size,effect,se\n1B,.3,.02\n7B,35,2"))


def test_a_spreadsheets_percentages_and_merged_names(tmp_path):
    def change(sheet):
        sheet.merge_cells("A2:A3")
        for cell in ("C2", "D2", "C3", "D3"):
            sheet[cell].number_format = "0.0%"

    rows = [["task", "size", "effect", "se"], ["a", "1,5B", 0.125, 0.01234], [None, "2B", 0.01234, 0.01]]
    assert points(workbook(tmp_path / "t.xlsx", rows, change), "task") == [
        (1.5e9, 0.125, 0.01234),
        (2e9, 0.01234, 0.01),
    ]


@pytest.mark.parametrize("by", [(), ("task",)])
@pytest.mark.parametrize("last", ["Total,8B,0.3,0.1", "Average,,0.3,0.1", "a,Mean,0.3,0.1", "Total,2"])
def test_summary_rows_are_left_out_with_a_note(last, by, tmp_path):
    path = write(tmp_path / "t.csv", f"task,size,effect,se\na,1B,0.1,0.1\na,7B,0.2,0.1\n{last}")
    assert points(path, *by) == [(1e9, 0.1, 0.1), (7e9, 0.2, 0.1)]
    assert "left out as a total or mean: line 4." in notes(path, *by)


def test_a_whole_curve_may_be_called_mean(tmp_path):
    path = write(tmp_path / "t.csv", "pool,size,effect,se\nmax,1B,1,1\nmean,1B,1,1\nmean,7B,2,1")
    assert [len(curve) for curve in read_curves(path, ["pool"]).points.values()] == [1, 2]


@pytest.mark.parametrize(("size", "total"), [("8x7B", 56), ("30B-A3B", 30), ("47B (13B active)", 47)])
def test_a_mixture_of_experts_says_which_count_is_used(size, total, tmp_path):
    path = write(tmp_path / "t.csv", f"size,effect,se\n{size},1,1")
    assert points(path) == [(total * 1e9, 1, 1)]
    assert f"total of {total}B" in notes(path)


@given(
    st.integers(1, 999),
    st.integers(0, 9),
    st.sampled_from([("m", 1e6), ("B", 1e9), ("t", 1e12)]),
    st.sampled_from(["{0}{2}{1}", "{0}.{1} {2}", "~{0},{1}{2}", "{0}.{1}{2}-A3B", "1x{0}.{1}{2}", "{0}.{1}{2}†"]),
)
def test_every_spelling_of_a_size_reads_alike(tmp_path_factory, whole, tenth, unit, spelling):
    text = f"size;effect;se\n{spelling.format(whole, tenth, unit[0])};1;1"
    assert points(write(tmp_path_factory.getbasetemp() / "spelled.csv", text)) == [
        ((whole + tenth / 10) * unit[1], 1, 1)
    ]
