"""A new log format needs only a reader and a line in the table of formats."""

import json

import pytest

from selfcorrect import load_results
from selfcorrect.driver.importing.reading import formats
from selfcorrect.driver.importing.reading.records import LogFormat, LoggedResult, ReportedMetric, Sample, frame_of
from tests.driver.importing.support import bring
from tests.support.harness import write_lines


def read_log(path, named):
    header, *lines = map(json.loads, path.read_text().splitlines())
    samples = [
        Sample(item_id=line["id"], scores={"acc": line["acc"]}, content=line["id"], asked=None) for line in lines
    ]
    result = LoggedResult(
        harness="Toy",
        path=path,
        model=header["toy"],
        task="t",
        metrics={"acc": ReportedMetric(sum(line["acc"] for line in lines) / len(lines), aim="high")},
        items=len(lines),
        samples=lambda: frame_of(samples),
    )
    return [result]


@pytest.mark.parametrize("given", ["", "run.jsonl"])
def test_a_listed_format_is_imported_even_with_a_suffix_that_tables_have(cli, tmp_path, monkeypatch, given):
    toy = LogFormat("Toy", (".jsonl",), lambda path, head: head.startswith(b'{"toy"'), read_log)
    monkeypatch.setattr(formats, "FORMATS", [*formats.FORMATS, toy])
    (folder := tmp_path / "logs").mkdir()
    write_lines(folder / "run.jsonl", [{"toy": "m-1b"}, *({"id": str(at), "acc": at % 2} for at in range(20))])
    bring(cli, folder / given)
    row = load_results("s", cli.out).metrics.filter(metric="acc", slice="all").row(0, named=True)
    assert (row["model"], row["value"], row["n"]) == ("m-1b", 0.5, 20)
    assert row["ci_low"] < 0.5 < row["ci_high"]
