import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from selfcorrect.analysis.verdicts.curve_tables import read_curves

CLEAN = """size,effect,se
810000000,0.002,0.005
1600000000,-0.004,0.005
3500000000,0.001,0.005
6400000000,0.003,0.005
13000000000,0,0.005
22000000000,0.2,0.005
52000000000,0.205,0.005
175000000000,0.198,0.005
"""
TYPED = """Effect of the instruction;;

Size;Effect;SE
175 billion;19,8%;0,5%
810M;0,2%;±0,5%
1,6b;−0,4%;0,5 %
3.500.000.000;0,1%;0,5%
;;
6,4 B;0,3%;0,5%
1,3E+10;0%;0,5%
22B params;20%;0,5%
52 bn;20,5%;0,5%
"""


def threshold(cli, tmp_path, text, *options, status=0):
    (tmp_path / "t.csv").write_text(text)
    return cli("threshold", "t.csv", *options, status=status)


def test_typed_table_gives_the_same_json_as_a_clean_one(cli, tmp_path):
    clean, typed = (json.loads(threshold(cli, tmp_path, text, "--json").stdout) for text in (CLEAN, TYPED))
    assert clean == typed
    (curve,) = clean
    keys = "verdict reason midpoint midpoint_low midpoint_high width width_low width_high next_size"
    assert list(curve)[:9] == keys.split()
    assert (curve["pattern"], curve["bracket_low"], curve["bracket_high"], curve["caveats"]) == ("jump", 13e9, 22e9, [])
    assert (curve["verdict"], curve["next_size"]) == ("sharp", None)
    assert 13e9 < curve["midpoint_low"] < curve["midpoint"] < curve["midpoint_high"] < 22e9
    assert "The curve: sharp" in threshold(cli, tmp_path, CLEAN).stdout
    assert "The curve: sharp" not in threshold(cli, tmp_path, CLEAN, "--sharp-factor", 1.5).stdout


def test_curves_are_told_apart_by_a_column_whose_values_stay_text(cli, tmp_path):
    rows = CLEAN.splitlines()[1:]
    text = "\n".join(["run,size,effect,se", *(f"007,{row}" for row in rows), *(f"NA,{row}" for row in rows[:2])])
    result = threshold(cli, tmp_path, text, "--by", "run", "--json")
    assert [(each["run"], each["verdict"]) for each in json.loads(result.stdout)] == [
        ("007", "sharp"),
        ("NA", "unresolved"),
    ]
    assert "2 curves were tested" in result.stderr
    assert "give --by COLUMN" in threshold(cli, tmp_path, text).stderr


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ("70B,0.2,0", "se is 0, and must be above 0"),
        ("70B,0.2,-1", "must be above 0"),
        ("70B,,0.1", "effect is empty"),
        ("70B,inf,0.1", "is not a number"),
        ("70B,1e200,0.1", "out of range"),
        ("70,0.2,0.1", "Give it a unit"),
        ("0,0.2,0.1", "size is 0"),
        ("17B-16E,0.2,0.1", "size '17B-16E' is not a number"),
        ("70B,20%,0.1", "Write both alike"),
    ],
)
def test_bad_row_is_named(row, message, cli, tmp_path):
    result = threshold(cli, tmp_path, CLEAN + row, "--json", status=2)
    assert "t.csv, line 10" in result.stderr
    assert message in result.stderr
    assert not result.stdout


def test_curve_past_the_limit_is_refused(cli, tmp_path):
    assert "may have 300 rows" in threshold(cli, tmp_path, CLEAN + "1B,0,1\n" * 300, status=2).stderr


@given(st.integers(10, 9999), st.sampled_from([("M", 6), (" b", 9), ("T", 12)]), st.sampled_from(".,"))
def test_sizes_round_trip(tmp_path_factory, tenths, unit, mark):
    path = tmp_path_factory.getbasetemp() / "sizes.csv"
    path.write_text(f"size;effect;se\n{tenths // 10}{mark}{tenths % 10}{unit[0]};0;1")
    assert read_curves(path).points[()][0][0] == pytest.approx(tenths / 10 * 10 ** unit[1])
