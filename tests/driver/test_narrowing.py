"""A rerun that takes something out of a stored sweep's tables."""

import re
import shlex
import shutil

import pytest

from selfcorrect import load_metrics
from tests.support.harness import conditions, models

BOTH = "--task", "admissions", "--task", "winogender"
ASKED = conditions("Q", "Q+IF", "Q+Irrelevant")


def printed(output, verb):
    (command,) = re.findall(rf"^  (selfcorrect {verb} .*)", output.partition("Running on")[0], re.MULTILINE)[:1]
    return shlex.split(command)[1:]


@pytest.mark.parametrize(
    ("count", "narrower", "named"),
    [
        (1, (*BOTH, *ASKED), r"1 model \(.*checkpoint-50\)"),
        (2, (*BOTH[:2], *ASKED), r"1 task \(winogender\)"),
        (2, (*BOTH, *ASKED[:4]), r"1 condition of admissions \(Q\+Irrelevant\)"),
        (2, (*BOTH, *ASKED, "--limit", 2), r"\d+ items of admissions"),
    ],
)
def test_a_narrower_rerun_names_what_leaves_and_its_command_brings_that_back(cli, ladder, count, narrower, named):
    cli.run(*models(*ladder[:2]), *BOTH, *ASKED, "--limit", 4)
    before, asked = cli.folder.metrics(), (*models(*ladder[:count]), "--limit", 4, *narrower)
    assert re.search(named, cli.run(*asked, "--dry-run"))
    assert not (cli.out / "_earlier").exists()
    assert re.search(named, output := cli.run(*asked))
    assert not cli.folder.metrics().equals(before)
    assert "takes these out" not in cli(*printed(output, "run")).output
    assert (cli.folder.metrics().equals(before), cli.loads) == (True, [])


@pytest.mark.parametrize("is_overwritten", [False, True])
def test_the_numbers_of_a_model_that_is_gone_can_still_be_read(cli, ladder, tmp_path, is_overwritten):
    grid, own = (*BOTH[:2], *ASKED[:2]), shutil.copytree(ladder[0], tmp_path / "own")
    cli.run(*models(own), *grid)
    before = cli.folder.metrics()
    shutil.rmtree(own)
    output = cli.run(*models(shutil.copytree(ladder[1], own) if is_overwritten else ladder[1]), *grid)
    cli(*(command := printed(output, "report")))
    assert load_metrics("s", command[-1]).equals(before)
    (note,) = (each for each in cli.folder.manifest().notes if "_earlier" in each)
    assert str(tmp_path) not in note
