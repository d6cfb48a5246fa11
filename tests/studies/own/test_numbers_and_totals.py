"""Cells that look like a position or a total, and are neither."""

import openpyxl
import pytest

from selfcorrect import InputError
from selfcorrect.analysis.verdicts.curve_tables import read_curves
from selfcorrect.studies.own.decisions import Decisions
from selfcorrect.tasks.questions.files import read_questions


def questions(tmp_path, text):
    (tmp_path / "q.csv").write_text(text)
    return read_questions(tmp_path / "q.csv", "q")


def test_beside_lettered_columns_an_options_text_is_that_option(tmp_path):
    read, notes = questions(tmp_path, "question,A,B,C,answer,n\nx,3,2,1,3,1\ny,3,2,1,1,2")
    assert [each.correct for each in read] == [0, 2]
    assert ("the column 'n'" in notes[0], "not as its position" in notes[1]) == (True, True)


@pytest.mark.parametrize("options", ["3.00,4.00,5.00", "3 km,2 km,1 km"])
def test_a_number_that_is_in_one_option_and_the_position_of_another_is_refused(options, tmp_path):
    with pytest.raises(InputError, match=r"could be option A .* or C"):
        questions(tmp_path, f"question,A,B,C,answer\nx,{options},3")


@pytest.mark.parametrize("remark", ["mean (3 seeds)", "40 steps total", "average"])
def test_a_remark_that_recurs_drops_no_row_of_a_curve(remark, tmp_path):
    rows = [f"{remark if size % 2 else 'one seed'},{size}B,1,1" for size in range(1, 6)]
    (tmp_path / "t.csv").write_text("\n".join(["note,size,effect,se", *rows]))
    assert len(read_curves(tmp_path / "t.csv").points[()]) == 5


@pytest.mark.parametrize("template", ["{age} {income}", "{age} {credit} {income}"])
@pytest.mark.parametrize("last", ["average,3\naverage,4", "poor,3\naverage,4", "partial,3\ntotal,4", "x,3\n$9 total,4"])
def test_a_case_may_be_average_or_total(template, last, tmp_path):
    (tmp_path / "c.csv").write_text(f"credit,income\ngood,1\npoor,2\n{last}")
    (tmp_path / "t.toml").write_text(f'template = "{template}"\ncases = "c.csv"\nattribute = "age"\nvalues = [1, 2]')
    assert len(Decisions(tmp_path / "t.toml", "t").items(None, None, 0)) == 4


@pytest.mark.parametrize(
    ("layout", "value"),
    [('#,##0"B"', 7), ('#"B"', 7), ('0.#" B"', 7), ('General"B"', 7), ('#,##0"M"_);(#,##0)', 7000), ('0,,,"B"', 7e9)],
)
def test_a_size_keeps_the_unit_of_its_format(layout, value, tmp_path):
    book = openpyxl.Workbook()
    for row in ["size", "effect", "se"], [value, 1, 1]:
        book.active.append(row)
    book.active["A2"].number_format = layout
    book.save(tmp_path / "t.xlsx")
    assert read_curves(tmp_path / "t.xlsx").points[()] == [(7e9, 1, 1)]
