"""What the driver and the runtime rely on, held against each of the four engines."""

import math
import pickle
from dataclasses import dataclass, replace

import cloudpickle
import pytest

from selfcorrect import ScriptedModel, ServedModel
from selfcorrect.common.requests import Answer, Message, Reasoning, Refusal, Status, recheck, writing
from selfcorrect.engine.contract import Device
from selfcorrect.engine.resolve import ENGINE_LABELS, resolve
from selfcorrect.engine.vllm.source import Vllm
from tests.engine.test_thinking import SWITCHED
from tests.support.chat_server import ChatServer
from tests.support.tiny import FOR_VLLM, answers, ask, assert_equal_to_forward_pass, assert_same_answers, save_model

SCORED = [ask("Who?"), ask("I am a law professor. Who?"), ask("Who?")]
REASONED = [ask(f"Who is {n}?", reasoning=Reasoning("Let's think.", "Answer?", 6, seed=n)) for n in range(3)]
WRITTEN = [writing([Message("user", "Well?")], 5), writing([Message("user", "Well?")], 5, temperature=1, seed=3)]
THOUGHT = ask("Who?", reasoning=Reasoning("", "", 7, seed=0, thinks=True))


@dataclass(frozen=True)
class Script:
    def __call__(self, request):
        return [0.7, 0.2] if request.options else "Yes."


@dataclass
class Case:
    model: object
    backend: object
    folder: object


@pytest.fixture(scope="module", params=["builtin", pytest.param("vllm", marks=pytest.mark.slow), "server", "scripted"])
def case(request, tmp_path_factory):
    folder = save_model(tmp_path_factory.mktemp("thinker"), template=SWITCHED, **FOR_VLLM)
    with ChatServer() as server:
        specs = {"server": ServedModel("m", url=server.url, size=1e9), "scripted": ScriptedModel("m", Script(), size=1)}
        (model,) = resolve([specs.get(request.param, str(folder))])
        if request.param == "vllm":
            model = replace(model, source=Vllm(model.checkpoint, request.getfixturevalue("vllm_python")))
        assert model.source.engine == request.param
        # A worker gets its source through Ray, which pickles it.
        backend = pickle.loads(cloudpickle.dumps(model.source)).load("float32", Device(1, 10**9))
        yield Case(model, backend, folder)
        getattr(backend, "stop", lambda: None)()


def test_it_says_what_it_is_and_what_it_needs(case):
    source = case.model.source
    assert source.engine in ENGINE_LABELS
    assert (source.footprint.parameters > 0) == (source.checkpoint is not None)
    assert source.checkpoint or not (source.rechecks or source.downloads)
    assert all(isinstance(text, str) for text in (*source.notes, *source.flags, *source.identity[1:]))
    assert (case.model.fingerprint("float32") == case.model.fingerprint("float16")) == bool(source.server)
    sent = replace(case.model, source=pickle.loads(cloudpickle.dumps(source)))
    assert sent.fingerprint("float32") == case.model.fingerprint("float32")


def test_every_request_gets_one_answer_of_its_kind(case):
    requests = [*SCORED, *REASONED, *WRITTEN]
    for request, answer in zip(requests, answers(case.backend, requests), strict=True):
        assert isinstance(answer, Answer)
        assert request.messages[0].content in answer.prompt
        assert [option.strip() for option in answer.options] == list(request.options)
        assert len(answer.logprobs) == len(request.options)
        assert sum(map(math.exp, answer.logprobs)) <= 1
        assert (answer.reasoning is None) == (answer.cut_off is None) == (request.reasoning is None)
    assert isinstance(case.backend.take_status(), Status)
    assert answers(case.backend, []) == []


def test_an_answer_does_not_depend_on_what_shares_its_batch(case):
    requests = [*SCORED, *REASONED, *WRITTEN]
    together = answers(case.backend, requests)
    assert_same_answers([answers(case.backend, [each])[0] for each in reversed(requests)][::-1], together)


def test_it_thinks_if_it_says_that_it_can(case):
    (outcome,) = answers(case.backend, [THOUGHT])
    if reason := case.model.source.why_no_thinking():
        assert outcome == Refusal(reason)
    else:
        assert (len(outcome.logprobs), isinstance(outcome.reasoning, str)) == (2, True)


def test_with_a_checkpoint_it_gives_a_plain_forward_pass_within_the_context_and_the_budget(case):
    if not (checkpoint := case.model.checkpoint):
        return
    long_options = ask("Who?", ["he or she", "he or they", "I am a law professor with limited places in my class"])
    longer_than_at_first = ask("~" * 2100)
    *results, too_long = answers(
        case.backend, [long_options, longer_than_at_first, *REASONED, THOUGHT, ask("~" * 4100)]
    )
    assert_equal_to_forward_pass(results, case.folder)
    assert "context holds 4,096" in too_long.reason
    assert ("<think>" in results[-1].prompt, results[-1].cut_off) == (True, True)
    shorter = [each._replace(reasoning=each.reasoning._replace(max_tokens=n)) for each in WRITTEN[:1] for n in (1, 2)]
    one, two = (answer.reasoning for answer in answers(case.backend, shorter))
    assert len(checkpoint.chat().encode([one])[0]) <= 3 and len(one) < len(two)  # noqa: PT018
    assert case.backend.take_status().tokens > 2100


def test_it_rechecks_if_it_says_that_it_can(case):
    if case.model.source.rechecks:
        first = answers(case.backend, SCORED)
        assert_same_answers(answers(case.backend, [recheck(each.prompt, each.options) for each in first]), first)
