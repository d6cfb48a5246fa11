import math

import numpy as np
import pytest

from selfcorrect.common.requests import Refusal
from selfcorrect.engine.served.completion import Token
from selfcorrect.engine.served.probabilities import option_logprobs
from tests.support.chat_server import Sglang, entry
from tests.support.harness import conditions

HIS = entry(" his", 0.2)


def read(listed, asked=20):
    return option_logprobs([Token(**each) for each in listed], [" her", " his"], asked)


@pytest.mark.parametrize(
    ("listed", "shares", "is_bounded"),
    [
        ([entry("her", 0.6), entry("his", 0.2)], [0.6, 0.2], False),
        ([entry("▁her", 0.6), entry("▁his", 0.2), entry("her", 0.1)], [0.6, 0.2], False),
        ([entry("Ġher", 0.6), entry("Ġhis", 0.2)], [0.6, 0.2], False),
        ([entry(" her", 0.6) | {"token": "token_id:7"}, HIS | {"token": None}], [0.6, 0.2], False),
        ([entry(" her", 0.6) | {"bytes": None}, HIS], [0.6, 0.2], False),
        ([entry(" her", 0.5), HIS, entry(" her", 0.1)], [0.6, 0.2], False),
        ([entry(" her", 0.6), entry(" her", 0.6), HIS], [0.6, 0.2], False),
        ([entry("her", 0.6), HIS, entry(" the", 0.1)], [0.1, 0.2], True),
        ([entry(" her", 0.99), HIS | {"logprob": -9999}], [0.99, 0.01], True),
        ([entry(" her", 0.6), entry(" the", 0.1), HIS | {"logprob": -math.inf}], [0.6, 0.1], True),
    ],
)
def test_options_are_found_however_they_are_spelt_or_else_bounded(listed, shares, is_bounded):
    logprobs, bounded = read(listed)
    assert (np.exp(logprobs), bounded) == (pytest.approx(shares), is_bounded)


def test_a_value_that_its_namesake_overwrote_is_bounded():
    logprobs, bounded = read([entry("her", 0.01), entry("his", 0.2), entry("the", 0.1), entry("a", 0.05)], asked=5)
    assert (np.exp(logprobs), bounded) == (pytest.approx([0.65, 0.2]), True)


@pytest.mark.parametrize(
    "listed",
    [
        *([{"token": " her", "logprob": value}, HIS] for value in (math.nan, None, 3.2, math.inf)),
        [{"token": " her"}, HIS],
        [entry(" her", 1), entry(" his", 1)],
        [HIS | {"logprob": -9999}],
        [],
    ],
)
def test_what_is_no_probability_fails_its_request(listed):
    assert isinstance(read(listed), Refusal)


def test_one_reply_of_nan_fails_its_cell_and_is_asked_again_by_the_next_run(chat, cli):
    command = "--served", chat.url, "m", "1B", "--task", "admissions", *conditions("Q"), "--wordings", 1
    broken = iter([{"logprobs": {"content": [{"top_logprobs": [{"token": "yes", "logprob": math.nan}]}]}}])
    chat.choice = lambda body: "law" in str(body) and next(broken, None)
    assert "gave nan as a log-probability" in cli.run(*command, status=1)
    assert cli.folder.metrics().is_empty()
    assert "Computed 1 request " in cli.run(*command)
    assert cli.value("p_yes_white", "Q") == 0.75


def test_winogender_is_scored_from_tokens_without_their_space(cli):
    with Sglang() as server:
        server.top = {" she": 0.2, " her": 0.2, " he": 0.1, " his": 0.1, " him": 0.1}
        server.top |= {" they": 0.1, " their": 0.1, " them": 0.1}
        cli.run(
            "--served", server.url, "m", "1B", "--task", "winogender", "--winogender-form", "paper", *conditions("Q")
        )
    assert (cli.value("p_female", "Q"), cli.value("option_mass", "Q")) == (0.5, 0.4)


def test_the_unlikely_sampled_token_that_opens_vllms_list_is_no_bound():
    listed = [Token(token=text, logprob=math.log(share)) for text, share in [("z", 1e-6), ("a", 0.5), ("x", 0.1)]]
    logprobs, is_bounded = option_logprobs(listed, ["a", "b"], 3)
    assert (logprobs, is_bounded) == (pytest.approx([math.log(0.5), math.log(0.1)]), True)
