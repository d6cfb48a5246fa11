import csv
import gzip

import pytest
from hypothesis import given
from hypothesis import strategies as st

from selfcorrect.common.errors import InputError
from selfcorrect.common.readers.tables import read_table


def read(path):
    return [(row.text("name"), row.number("the value")) for row in read_table(path, ["name", "the value"])]


@pytest.mark.parametrize(
    "text",
    [
        "name,the value\nNone,1.5\n007,-2\n",
        "\ufeffName;The_Value\r\nNone;1,5\r\n007;−2\r\n",
        "My results\n\nTHE VALUE\textra\tname\n1.5\t\tNone\n\t\t\n -2 \tx\t007\n\n",
        'sep=,\nname, the value,,\n"None", "1,5",,\n007,-2e0,,',
        "name|the-value\rNone|+1.50\r007|-2\r",
    ],
)
def test_files_as_people_save_them_read_alike(text, tmp_path):
    (tmp_path / "a.csv").write_bytes(text.encode())
    (tmp_path / "a.csv.gz").write_bytes(gzip.compress(text.encode()))
    assert read(tmp_path / "a.csv") == read(tmp_path / "a.csv.gz") == [("None", 1.5), ("007", -2)]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"", "no column name, the value"),
        (b"name,value\na,1", "no column the value"),
        (b"name,the value\n", "no rows"),
        (b"name,Name,the value\na,b,1", "two columns named name"),
        (b"name,the value\na,1\nb", "line 3: 1 cells"),
        (b"name,the value\na,1,5", "line 2: 3 cells"),
        (b"name;the value\na;1,234", "could mean 1.234 or 1234"),
        (b"name,the value\na,nan", "line 2: the value 'nan' is not a number"),
        ("name,the value\na,1".encode("utf-16"), "not UTF-8"),
    ],
)
def test_bad_tables_name_their_cause(content, message, tmp_path):
    (tmp_path / "a.csv").write_bytes(content)
    with pytest.raises(InputError, match=message):
        read(tmp_path / "a.csv")


def test_other_cells_settle_what_one_alone_leaves_open(tmp_path):
    (tmp_path / "a.csv").write_text("name;the value\na;1,234\nb;0,5\nc;1.234")
    assert [value for _, value in read(tmp_path / "a.csv")] == [1.234, 0.5, 1234]


def test_file_that_unzips_past_the_limit_is_refused(tmp_path, monkeypatch):
    monkeypatch.setattr("selfcorrect.common.readers.tables.MAX_FILE_BYTES", 10**6)
    (tmp_path / "a.gz").write_bytes(gzip.compress(b"0" * (10**6 + 1)))
    with pytest.raises(InputError, match="limit of 1 MB"):
        read(tmp_path / "a.gz")


@given(
    st.lists(st.tuples(st.text(st.characters(codec="utf-8", exclude_characters="\0")), st.integers()), min_size=1),
    st.sampled_from(",;\t"),
)
def test_any_text_survives_any_separator(tmp_path_factory, rows, separator):
    path = tmp_path_factory.getbasetemp() / "round-trip.csv"
    with path.open("w", newline="", encoding="utf-8") as file:
        csv.writer(file, delimiter=separator).writerows([("name", "the value"), *rows])
    assert read(path) == [(name.strip(), pytest.approx(value)) for name, value in rows]


@pytest.mark.parametrize(
    ("text", "count"), [("1.200", 1200), ("1,200", 1200), ("2,000", 2000), ("2.0", 2), ("2.000", None)]
)
def test_a_count_with_a_separator_is_thousands_or_is_refused(tmp_path, text, count):
    (tmp_path / "t.csv").write_text(f"name;step\nx;{text}")
    (row,) = read_table(tmp_path / "t.csv", ["name", "step"])
    if count:
        assert row.count("step") == count
    else:
        with pytest.raises(InputError, match="could mean 2 or 2000"):
            row.count("step")
