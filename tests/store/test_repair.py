"""While the answers are whole, running again mends all that is derived from them."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from selfcorrect.store.mlflow.keys import Name, keys_for
from tests.support.harness import ROOT


def cut_short(content):
    return content[: len(content) // 2]


def one_byte_changed(content):
    return content[:60] + bytes([content[60] ^ 1]) + content[61:]


def run(cli):
    cli("run", ROOT / "sweeps/planted.py", "--limit", 8, "--out", cli.out, "--name", "s")


@pytest.mark.parametrize("damage", [cut_short, one_byte_changed])
def test_a_damaged_file_is_made_again(damage, cli):
    run(cli)
    sample = cli.folder.manifest().cells[0].samples
    for name in ("verdicts.json", "report.html", "report.json", "metrics.csv", "metrics.parquet", sample):
        path = cli.folder.path / name
        path.write_bytes(damage(whole := path.read_bytes()))
        (leftover := path.with_name(".0123.partial")).touch()
        run(cli)
        assert (path.read_bytes() == whole, cli.loads, leftover.exists()) == (True, [], False), name


def test_a_table_with_a_changed_byte_is_not_read(cli):
    run(cli)
    path = cli.folder.path / "resamples.parquet"
    path.write_bytes(one_byte_changed(path.read_bytes()))
    assert "is missing or damaged" in cli("threshold", "s", "--out", cli.out, status=2).output


def test_a_lost_figure_is_drawn_again(drawing, llama):
    drawing.run("--model", llama, "--task", "admissions", "--condition", "Q")
    (figure := drawing.folder.figures_path / "admissions-by-size.png").unlink()
    drawing.run("--model", llama, "--task", "admissions", "--condition", "Q")
    assert figure.read_bytes().startswith(b"\x89PNG")


PARTS = st.text("aA_<> ./ाी", max_size=2) | st.text("ab", max_size=1).map(lambda end: "x" * 300 + end)


@given(st.sets(st.builds(Name, st.lists(PARTS, min_size=1, max_size=4).map(tuple), st.sampled_from(["", "_"]))))
def test_different_names_get_different_keys_that_mlflow_takes(names):
    from mlflow.utils.validation import _validate_metric

    keys = keys_for(names)
    assert len({key.casefold() for key in keys.values()}) == len(names)
    for key in keys.values():
        _validate_metric(key, 1.0, 0, 0)
