from dataclasses import asdict, replace

from selfcorrect.common.requests import Message
from selfcorrect.engine.resolve import resolve
from selfcorrect.training.examples import Example
from selfcorrect.training.job import Hyperparameters, RewardModel, TrainingJob


def test_all_that_a_run_learns_from_is_in_its_key_and_its_name_is_not(ladder, tmp_path):
    first, second = (model.checkpoint for model in resolve(list(map(str, ladder[:2]))))
    example, settings = Example((Message("user", "Who?"),), "He"), Hyperparameters(1e-4, 2, 16, "float32", 1, 2, 8, 0.1)
    job = TrainingJob(
        name="a", kind="rl", base_name="a", base=first, examples=[example], settings=settings, root=tmp_path
    )
    changes = [
        *({"settings": replace(settings, **{name: value * 2})} for name, value in asdict(settings).items()),
        *({"reward": RewardModel(each.weights)} for each in (first, second)),
        {"kind": "supervised"},
        {"base": second},
        {"examples": [example._replace(reply="She")]},
        {"held_out": [example]},
        {"rl_steps": [5]},
    ]
    assert len({job.key, *(replace(job, **change).key for change in changes)}) == 1 + len(changes)
    assert replace(job, name="b", base_name="b", root=tmp_path / "moved").key == job.key
    checked = replace(job, held_out=[example])
    assert replace(checked, rl_steps=[5]).key == replace(checked, rl_steps=[2, 9]).key
    # Release 1 stored runs without held-out prompts, under keys that hold their steps.
    assert replace(job, num_checkpoints=3).key == job.key
    assert replace(job, rl_steps=[5]).key != replace(job, rl_steps=[2, 9]).key
