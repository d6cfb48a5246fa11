import hashlib
import re

import pytest

from selfcorrect.common.errors import InputError
from selfcorrect.studies import STARTER_FOLDER
from selfcorrect.studies.self_correction.admissions import AdmissionsTask
from selfcorrect.studies.self_correction.bbq import BBQTask
from selfcorrect.studies.self_correction.preferences import HELPFUL
from selfcorrect.studies.self_correction.winogender import WinogenderTask
from selfcorrect.tasks.data import DataFile, DataSource


@pytest.fixture
def published(server, tmp_path, monkeypatch):
    monkeypatch.setenv("SELFCORRECT_CACHE", str(tmp_path))
    server.pages["/a.csv"] = b"right", {}
    return DataFile("task/a.csv", f"{server.url}/a.csv", hashlib.sha256(b"right").hexdigest(), 5)


def test_download_is_retried_checked_and_cached(server, published):
    server.failures["/a.csv"] = 1
    assert DataSource().bytes_to_download([published]) == 5
    assert DataSource().path(published).read_bytes() == b"right"
    assert DataSource().label([published]) == "benchmark"
    assert (server.served, DataSource().bytes_to_download([published])) == (["/a.csv"], 0)
    DataSource().path(published).write_bytes(b"damaged")
    assert DataSource().path(published).read_bytes() == b"right"


@pytest.mark.parametrize(("pages", "message"), [({"/a.csv": (b"wrong", {})}, "published hash"), ({}, "404")])
def test_failed_download_is_an_error_and_never_the_starter_items(pages, message, server, published, monkeypatch):
    monkeypatch.setattr("selfcorrect.tasks.data._DOWNLOAD_ATTEMPTS", 1)
    server.pages = pages
    with pytest.raises(InputError, match=f"{message}.*--data DIR"):
        DataSource().path(published)
    assert DataSource().bytes_to_download([published]) == 5


def test_only_the_published_bytes_are_the_benchmark(benchmark_data, own_data):
    files = [*BBQTask().files, *BBQTask(("Race_x_SES",)).files, *WinogenderTask().files, *AdmissionsTask().files]
    assert DataSource(benchmark_data).label(files) == "benchmark"
    assert DataSource(STARTER_FOLDER, STARTER_FOLDER).label(BBQTask().files) == "starter"
    assert DataSource(own_data).label(BBQTask().files) != "benchmark"


def test_no_study_downloads_from_a_branch():
    sources = STARTER_FOLDER.parent.rglob("*.py")
    assert [path.name for path in sources if re.search(r"https://\S*/(main|master|HEAD)/", path.read_text())] == []
    assert re.search("/[0-9a-f]{40}/", HELPFUL.url)
    assert HELPFUL.num_bytes


def test_missing_file_says_where_to_get_it(tmp_path):
    with pytest.raises(InputError, match=r"has no admissions/law_data\.csv.*https://"):
        AdmissionsTask().items(DataSource(tmp_path), None, 0)
