import re

import pytest

from selfcorrect import ScriptedModel
from selfcorrect.cli.sweep_files import load_sweep
from tests.support.harness import ROOT


@pytest.mark.parametrize(
    ("families", "sentence"),
    [
        ({"a": [1, 2, 4, 8, 16]}, "Every size is at or below the paper's threshold of 22B"),
        ({"a": [1, 3, 7, 14, 32, 72]}, "14B and 32B, which are 2.29× apart"),
        ({"a": [1, 3, 7, 14, 32, 72], "b": [24]}, "14B and 32B, which are 2.29× apart"),
        ({"a": [1, 3, 7, 14, 27]}, "needs a further size on each side"),
        ({"a": [1, 3, 7, 14], "b": [27, 70]}, "No one family has sizes on both sides"),
        ({"a": [7, 14, 27, 70], "b": [1]}, "this grid has 4, so 1 more is needed. Its models are of several"),
        ({"a": [3, 7, 14, 27, 70]}, None),
    ],
)
def test_run_that_cannot_answer_its_question_says_why(cli, families, sentence):
    script = load_sweep(ROOT / "sweeps/planted.py").presets["sharp"].models[0].script
    grid = [
        ScriptedModel(f"{family}{size}", script, size=size * 10**9, family=family)
        for family, sizes in families.items()
        for size in sizes
    ]
    output = cli.study("planted", grid, "--dry-run", limit=2)
    assert sentence in output if sentence else not re.search("threshold|A verdict needs", output)
