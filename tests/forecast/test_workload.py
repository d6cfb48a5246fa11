import pytest

from selfcorrect.common.requests import Message, Reasoning, Request
from selfcorrect.forecast.seconds import Clock, typical_footprint
from selfcorrect.forecast.timing import DeviceRates
from selfcorrect.forecast.workload import Workload, count_tokens

H200 = Clock(DeviceRates(659e12, 44e12, 3e12), "float16", is_gpu=True, engine="builtin")


def asking(texts, reasoning=None):
    return [Request((Message("user", text),), "", ("a", "b"), reasoning) for text in texts]


def test_shared_prefixes_are_counted_once():
    shared, apart = (
        count_tokens(asking(form.format(n) for n in "abcd"), 4, 0) for form in ("x" * 399 + "{}", "{}" + "x" * 399)
    )
    assert shared.separate_tokens == apart.separate_tokens
    assert apart.merged_tokens - shared.merged_tokens == pytest.approx(3 * 399 / 4)


def test_sample_of_many_requests_stands_for_all():
    work = count_tokens(asking((f"{n:05} and so on" for n in range(10_000)), Reasoning("", "", 32, 0)), 4, 0)
    assert (work.writers, work.written_tokens) == (10_000, pytest.approx(320_000))


def test_gpu_estimate_gives_back_the_rates_that_it_rests_on():
    model = typical_footprint(8 * 10**9)
    scoring = H200.model_seconds(Workload(merged_tokens=1, separate_tokens=1), model, 150e9, takes_tree=True).computing
    assert 2 * (model.parameters - model.outside_layers) / scoring / 659e12 == pytest.approx(0.63, rel=0.1)
    writing = Workload(writers=1e4, written_tokens=1e6, context_tokens=250e6)
    assert 1e6 / H200.model_seconds(writing, model, 150e9, takes_tree=True).computing == pytest.approx(
        2.3 * 2700, rel=0.1
    )
