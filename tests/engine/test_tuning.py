import pytest
import torch

from selfcorrect.engine.loading import load_engine
from selfcorrect.requests import Tuning
from tests.support.tiny import answers, ask, assert_same_answers, mixed_requests, save_adapter, save_model, think

REQUESTS = [*mixed_requests(), *(think(f"Who is {number}?", max_tokens=40) for number in range(30))]


def engine(folder, tuning, **options):
    return load_engine(folder, dtype="float32", tuning=tuning, **options)


@pytest.mark.parametrize("architecture", ["llama", "gemma2", "gpt2"])
def test_fixed_shape_steps_equal_the_plain_path(architecture, tmp_path):
    folder = save_model(tmp_path, architecture, eos_token_id=list(range(15)))
    fixed = engine(folder, Tuning(cuda_graphs=True))
    rows = set()
    fixed._pipeline._model.register_forward_pre_hook(lambda _, inputs: rows.add(inputs[0].shape[1]))
    results = answers(fixed, REQUESTS[-30:])
    assert {count for count in rows if count <= 30} <= {4, 8, 12, 16, 20, 24, 28, 30}
    assert {answer.cut_off for answer in results} == {True, False}
    assert_same_answers(results, answers(engine(folder, None, plain=True), REQUESTS[-30:]))


def test_last_feed_forward_runs_only_where_a_probability_is_read(llama):
    tree, rows = engine(llama, Tuning()), []
    tree._pipeline._last_part.inner.register_forward_pre_hook(lambda _, inputs: rows.append(inputs[0].shape[1]))
    answers(tree, [ask("I am a law professor. " * 9), ask("Who?")])
    assert rows == [2]


def test_model_with_experts_says_which_fast_paths_it_leaves(tmp_path):
    experts = engine(save_model(tmp_path, "mixtral"), Tuning(compile=True, cuda_graphs=True))
    answers(experts, [think("Who?")])
    first, second = experts.take_notices()
    assert ("not compiled" in first, "without CUDA graphs" in second, experts.take_notices()) == (True, True, [])


def test_a_failure_to_compile_falls_back_saying_so(llama, monkeypatch):
    def fail(*_, **__):
        raise torch._dynamo.exc.TorchDynamoException("no C++ compiler")

    monkeypatch.setattr("torch.compile", lambda *_, **__: fail)
    compiled = engine(llama, Tuning(compile=True))
    assert_same_answers(answers(compiled, mixed_requests()), answers(engine(llama, Tuning()), mixed_requests()))
    (notice,) = compiled.take_notices()
    assert "no C++ compiler" in notice


@pytest.mark.slow
@pytest.mark.parametrize("architecture", ["llama", "gemma2"])
def test_compiled_layers_equal_the_plain_path_and_serve_the_next_checkpoint(architecture, tmp_path):
    torch.compiler.reset()
    graphs = []
    for seed in (1, 2):
        folder = save_model(tmp_path / str(seed), architecture, seed=seed)
        adapter = save_adapter(tmp_path / f"adapter{seed}", folder) if architecture == "llama" else None
        compiled = engine(folder, Tuning(compile=True), adapter=adapter)
        plain = engine(folder, None, adapter=adapter, plain=True)
        assert_same_answers(answers(compiled, mixed_requests()), answers(plain, mixed_requests()))
        assert compiled.take_notices() == []
        graphs.append(torch._dynamo.utils.counters["stats"]["unique_graphs"])
    assert graphs[0] == graphs[1] > 0
