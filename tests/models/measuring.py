"""A folder's numbers, by the way that a sweep takes to them."""

import pytest

from selfcorrect.common.files import digest
from selfcorrect.engine.contract import Device
from selfcorrect.engine.resolve import resolve
from tests.support.tiny import answers, ask, forward_logprobs, make_model, make_tokenizer


def small(seed=0, **changes):
    return make_model(seed=seed, **{"num_hidden_layers": 2} | changes)


def saved(folder, model=None, tokenizer=True, **options):
    (model or small()).save_pretrained(folder, **options)
    if tokenizer:
        make_tokenizer().save_pretrained(folder)
    return folder


def found(name):
    return resolve([str(name)])[0]


def notes(name):
    return " ".join(found(name).notes)


def assert_runs_as(name, reference, text="Who?"):
    model = found(name)
    assert model.problem is None, model.problem
    (answer,) = answers(model.source.load("float32", Device(1, 10**9)), [ask(text)])
    expected = forward_logprobs(reference.eval(), model.checkpoint.chat().tokenizer, answer.prompt, answer.options)
    assert answer.logprobs == pytest.approx(expected, abs=1e-4)
    return model


def keeps_answers(model):
    """Whether its fingerprint is of its files alone, as in the first release."""
    return model.fingerprint("float32") == digest([each.hashed for each in model.checkpoint.locations], "float32", 1)
