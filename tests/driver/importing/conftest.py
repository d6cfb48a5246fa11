import tarfile
from pathlib import Path

import pytest

from tests.driver.importing.support import edit


@pytest.fixture
def logs(tmp_path):
    """The logs that make_logs.py had the harnesses write, with counts of parameters near those in the models' names."""
    with tarfile.open(Path(__file__).with_name("logs.tar.xz")) as archive:
        archive.extractall(tmp_path, filter="data")
    for path in tmp_path.glob("logs/lm-eval/*/results*.json"):
        count = int(path.parent.name.removeprefix("tiny-").removesuffix("m")) * 1_100_000
        edit(path, lambda log, count=count: log["config"].update(model_num_parameters=count))
    return tmp_path / "logs"
