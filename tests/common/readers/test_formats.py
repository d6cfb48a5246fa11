import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from selfcorrect.common.errors import InputError
from selfcorrect.common.readers.tables import read_table
from tests.support.tables import FORMATS, save, workbook, write

HEADER = ["name", "text", "note"]
CELLS = st.text("ab7 ,;|\t\n\"'*_-.é誰", max_size=8).map(str.strip)


def read(path, columns=HEADER):
    return [[row.text(column) for column in columns] for row in read_table(path, columns)]


def notes(path, columns=HEADER):
    return " ".join(read_table(path, columns).notes())


@pytest.mark.parametrize("suffix", FORMATS)
@settings(max_examples=20)
@given(st.lists(st.tuples(CELLS, CELLS), min_size=1, max_size=5))
def test_any_table_comes_back_from_any_format(tmp_path_factory, suffix, cells):
    rows = [[f"row {number}", *each] for number, each in enumerate(cells)]
    assert read(save(tmp_path_factory.getbasetemp() / f"any.{suffix}", [HEADER, *rows])) == rows


@settings(max_examples=200)
@given(st.sampled_from(",;\t"), st.lists(st.tuples(st.integers(0, 11), st.integers(0, 3)), min_size=1, max_size=3))
def test_stray_quotation_marks_never_cost_a_row(tmp_path_factory, separator, strays):
    cells = [f"c{number:02}" for number in range(12)]
    for at, place in strays:
        cells[at] = f'{cells[at][:place]}"{cells[at][place:]}'
    lines = [separator.join(row) for row in (HEADER, *(cells[at : at + 3] for at in range(0, 12, 3)))]
    try:
        rows = read(write(tmp_path_factory.getbasetemp() / "stray.txt", "\n".join(lines)))
    except InputError as error:
        problem = str(error)
    else:
        assert [cell.replace('"', "") for row in rows for cell in row] == [f"c{number:02}" for number in range(12)]
        return
    assert "stray.txt, line " in problem


@pytest.mark.parametrize("separator", ",;\t")
@pytest.mark.parametrize(
    "rows", ['a,b,"rerun\nc,d,e\nf,g,h', 'a,b,"rerun\nc,d,e\n\nf,g,5"\ni,j,k', 'a,b,"rerun\nc,d,"again\nf,g,h']
)
def test_an_open_quotation_mark_is_refused_at_its_own_line(rows, separator, tmp_path):
    with pytest.raises(InputError, match="line 3: a quotation mark opens"):
        read(write(tmp_path / "t.txt", f"name,text,note\nx,y,z\n{rows}".replace(",", separator)))


@pytest.mark.parametrize(
    ("text", "row"),
    [
        ('name\ttext\tnote\n"Stop," he said\t"Yes"\t5"', ['"Stop," he said', '"Yes"', '5"']),
        ('name\ttext\tnote\n"""Stop,"" he said"\t"one\ntwo"\t', ['"Stop," he said', "one\ntwo", ""]),
        ('name,text,note\n"Tom, Ann, and Bo met.\nWho?" ,say "no",c', ["Tom, Ann, and Bo met.\nWho?", 'say "no"', "c"]),
    ],
)
def test_quotation_marks_that_belong_to_a_cell_stay(text, row, tmp_path):
    assert read(write(tmp_path / "t.txt", text)) == [row]


@pytest.mark.parametrize("name", ["t.md", "t.txt"])
def test_markdown_loses_its_markup_and_no_text(name, tmp_path):
    text = (
        "# Title\n\n**Name** | Text | Note\n:--|:-:|--:\n**a** | x \\| y | 2*3*4\n| *b* | - | $\\pi$ |\n\nA caption.\n"
    )
    path = write(tmp_path / name, text)
    assert read(path) == [["a", "x | y", "2*3*4"], ["b", "-", "$\\pi$"]]
    assert "1 row above the header" in notes(path)
    assert "1 line of text below" in notes(path)


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        ("t.md", "|name|text|note|\n|-|-|-|\n|a|b|c|d|", "line 3: 4 cells"),
        ("t.md", "|name|text|note|\n|-|-|-|\n|a|b|c|\n\n|x|y|z|\n|-|-|-|\n|1|2|3|", "line 5: a second table"),
        ("t.jsonl", '{"name": "a", "text": "b", "note": "c", "note": "d"}', "line 1: the key 'note' comes twice"),
        ("t.jsonl", '{"name": "a", "text": "b", "note": "c", "Note": "d"}', "line 1: note comes twice"),
        ("t.jsonl", '{"name": "\\ud800", "text": "b", "note": "c"}', "line 1: it has half"),
        ("t.jsonl", "\n".join(f'{{"key {number}": 1}}' for number in range(1002)), "limit of 1,000 columns"),
        ("t.csv", "name,text,note" + ",x" * 1000, "limit of 1,000 columns"),
        ("t.csv", "name,text,note\n" + "," * 2_000_001, "line 2 is longer than the limit"),
        ("t.csv", "name,text,note" + "\n" * 3_000_001, "limit of 3,000,000 lines"),
        ("t.csv", "name,text,note\na,b,c\0\0", "line 2 has a zero byte"),
        ("t.csv", "```csv\nname,text,note\na,b,c\n```", "inside a Markdown code fence"),
        ("t.jsonl", '```json\n{"name": "a", "text": "b", "note": "c"}\n```', "inside a Markdown code fence"),
        ("t.parquet", "name,text,note", "is no Parquet file"),
    ],
    ids=lambda value: value[:20],
)
def test_what_is_damaged_or_past_a_limit_is_refused(name, text, message, tmp_path):
    with pytest.raises(InputError, match=message):
        read(write(tmp_path / name, text))


@pytest.mark.parametrize("suffix", FORMATS)
def test_every_format_names_its_other_columns_and_counts_its_rows(suffix, tmp_path):
    path = save(tmp_path / f"t.{suffix}", [[*HEADER, "Source"], *[["a", "b", "c", "d"]] * 3])
    assert notes(path) == f"In t.{suffix}, not used: the column 'Source'."
    with pytest.raises(InputError, match="limit of 2 rows"):
        read_table(path, HEADER, most_rows=2)


def test_a_parquet_file_is_held_to_its_unpacked_size(tmp_path, monkeypatch):
    monkeypatch.setattr("selfcorrect.common.readers.tables.MAX_FILE_BYTES", 10**5)
    with pytest.raises(InputError, match="unpacked, is larger"):
        read(save(tmp_path / "t.parquet", [HEADER, *[["a" * 1000, "b", "c"]] * 101]))


def test_columns_without_a_heading_and_repeated_headers_are_named(tmp_path):
    path = write(tmp_path / "t.csv", ",name,text,note,\n0,a,b,c,\n,name,text,note,\n1,d,e,f,")
    assert read(path) == [list("abc"), list("def")]
    assert "column number 1 (no heading)." in notes(path)
    assert "repeated header: line 3." in notes(path)


def test_merged_cells_fill_their_range(tmp_path):
    rows = [["Title"], ["name", "Both"], [None, "text", "note"], ["a", "b", "c"], [None, "d"], ["Part 2"], ["e", "f"]]
    ranges = ["A1:C1", "A2:A3", "B2:C2", "A4:A5", "C4:C5", "A6:C6", "B7:C7"]
    path = workbook(tmp_path / "t.xlsx", rows, lambda sheet: list(map(sheet.merge_cells, ranges)))
    assert read(path) == [list("abc"), list("adc"), list("eff")]
    assert "title or a repeated header: row 6." in notes(path)


def test_hidden_rows_and_other_sheets_are_named(tmp_path):
    def change(sheet):
        sheet.row_dimensions[3].hidden = True
        sheet.parent.create_sheet("Old").append(HEADER)
        sheet.parent["Old"].sheet_state = "hidden"

    path = workbook(tmp_path / "t.xlsx", [HEADER, list("abc"), list("def")], change)
    assert read(path) == [list("abc"), list("def")]
    assert "and not 'Old'. In t.xlsx, read like the others: 1 hidden row (3)." in notes(path)


def test_a_formula_without_a_value_and_a_cell_past_the_last_column_are_refused(tmp_path):
    path = workbook(tmp_path / "t.xlsx", [HEADER, ["a", "b", "=A2"]])
    assert read(path, HEADER[:2]) == [["a", "b"]]
    with pytest.raises(InputError, match="row 2: note is a formula with no saved value"):
        read(path)
    with pytest.raises(InputError, match="limit of 1,000 columns"):
        read(workbook(path, [HEADER, list("abc")], lambda sheet: sheet.cell(2, 1001, "x")))


def test_number_formats_add_units_and_never_take_digits(tmp_path):
    shown = [(0.125, "0.0%", "12.5%"), (0.01234, "0.0%", "1.234%"), (7, "000", "007"), (560, '0"M"', "560M")]

    def change(sheet):
        for row, (value, number_format, _) in enumerate(shown, 2):
            sheet.cell(row, 1, value).number_format = number_format

    assert read(workbook(tmp_path / "t.xlsx", [["name"]], change), ["name"]) == [[text] for *_, text in shown]
