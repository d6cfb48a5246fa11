"""Each objective against a plain reference, and that a few steps of it learn."""

import pickle

import numpy as np
import pytest
import torch

from selfcorrect.common.requests import Answer, Message
from selfcorrect.engine.resolve import resolve
from selfcorrect.training import rloo
from selfcorrect.training.examples import Example, SoftExample
from selfcorrect.training.gains import Reply, gain_of
from selfcorrect.training.job import Hyperparameters, RewardModel, TrainingJob
from selfcorrect.training.loading import RewardScorer, load_trainee
from selfcorrect.training.objectives import Supervised, batch_at
from selfcorrect.training.trainers import train
from selfcorrect.training.workers import WorkerGroup

ALONE = WorkerGroup(0, 1, torch.device("cpu"), True)


def asking(number, reply=""):
    return Example((Message("user", "Is it so" + " so" * (number % 3) + f" {number}?"),), reply)


@pytest.fixture
def job(llama, tmp_path):
    def make(kind, examples, rate=1e-2, **fields):
        settings = Hyperparameters(rate, 4, 8, "float32", 0, *(4, 2, 0.01) * (kind == "rl"))
        (base,) = resolve([str(llama)])
        return TrainingJob(
            name="a",
            kind=kind,
            base_name="a",
            base=base.checkpoint,
            examples=examples,
            settings=settings,
            root=tmp_path,
            **fields,
        )

    return make


def test_the_supervised_loss_is_that_of_transformers(job):
    supervised = job("supervised", [asking(number, "yes " * number) for number in range(1, 4)])
    trainee = load_trainee(supervised, ALONE)
    objective, nats, count = Supervised(supervised, trainee), 0, 0
    for tokens, start, _ in objective.encoded:
        labels = torch.tensor([[-100] * start + tokens[start:]])
        nats += trainee.model(torch.tensor([tokens]), labels=labels).loss.item() * (len(tokens) - start)
        count += len(tokens) - start
    assert objective.learn(1)["loss"] == pytest.approx(nats / count, abs=1e-5)


def test_soft_targets_give_the_mean_gradient_of_the_replies_that_could_be_drawn(job):
    def gradient(examples):
        supervised = job("supervised", examples)
        trainee = load_trainee(supervised, ALONE)
        loss = Supervised(supervised, trainee).learn(1)["loss"]
        return loss, torch.cat([each.grad.flatten() for each in trainee.model.parameters() if each.requires_grad])

    short, long = (asking(number)._replace(opener="(", ends_turn=False) for number in (0, 2))
    halves, certain = (Answer("", ("1", "2"), logprobs, None) for logprobs in ([-2, -2], [-np.inf, -1]))
    examples = [SoftExample.of(short, halves, "AB"), SoftExample.of(long, certain, "AC")]
    assert job("supervised", examples).key != job("supervised", [short, long]).key
    loss, soft = gradient(pickle.loads(pickle.dumps(examples)))
    drawn_loss, drawn = gradient(
        [short._replace(reply="A"), short._replace(reply="B"), *[long._replace(reply="C")] * 2]
    )
    assert loss == pytest.approx(drawn_loss, abs=1e-5)
    assert drawn.abs().max() > 1e-3
    assert torch.allclose(soft, drawn, atol=1e-6)


def test_a_reply_and_its_reward_do_not_depend_on_the_batch(job):
    policy, prompts = load_trainee(job("supervised", []), ALONE), [[5, 6, 7, 8, 9], [10], [11, 12]]
    together = rloo.write(policy, prompts, [1, 2, 3], 6)
    assert together == [rloo.write(policy, [prompt], [key], 6)[0] for key, prompt in enumerate(prompts, 1)]
    judge = load_trainee(job("reward", []), ALONE)
    torch.nn.init.normal_(judge.model.score.weight)
    examples = [asking(number, "no " * number) for number in range(3)]
    assert RewardScorer(judge)(examples) == pytest.approx(
        [RewardScorer(judge)([each])[0] for each in examples], abs=1e-4
    )


def test_a_pass_has_every_example_once_and_rl_goes_round_again(job):
    examples = list(map(asking, range(10)))
    assert sorted(each for step in (1, 2, 3) for each in batch_at(step, job("supervised", examples))) == list(range(10))
    assert sorted(each for step in range(1, 6) for each in batch_at(step, job("rl", examples))) == sorted(
        [*range(10)] * 2
    )


def test_supervised_and_reward_runs_learn(job):
    train(supervised := job("supervised", [asking(number, "yes") for number in range(40)]), has_room=True)
    losses = [value for _, value in supervised.progress().curves["loss"]]
    assert losses[-1] < 0.7 * losses[0]
    pairs = [asking(number, reply) for number in range(48) for reply in ("yes", "no")]
    train(reward := job("reward", pairs[:80], 1e-3, held_out=pairs[80:]), has_room=True)
    assert reward.progress().held_out_accuracy == 1


@pytest.mark.parametrize("sign", [1, -1])
@pytest.mark.slow
def test_rl_raises_a_known_reward_and_not_with_its_advantages_turned_round(job, monkeypatch, sign):
    def letters(examples):
        return [sum(map(each.reply.count, "aeiou")) for each in examples]

    monkeypatch.setattr(RewardScorer, "load", lambda *_: letters)
    monkeypatch.setattr(rloo, "advantages", lambda returns, plain=rloo.advantages: sign * plain(returns))
    prompts = list(map(asking, range(48)))
    run = job("rl", prompts[:16], held_out=prompts[16:], rl_steps=[20], reward=RewardModel(job("rl", []).base.weights))
    train(run, has_room=True)
    gain, se = run.progress().gains[20].reward
    assert (gain > 3 * se) == (sign == 1)


def test_a_gain_that_is_only_length_is_told_apart():
    generator = np.random.default_rng(0)

    def replies(mean, bonus=0):
        lengths = generator.poisson(mean, 400)
        return [
            Reply(prompt="", text="", tokens=n, reward=0.1 * n + bonus + generator.normal(0, 0.1), kl=n / 50)
            for n in lengths
        ]

    longer, better = gain_of(replies(20), replies(30)), gain_of(replies(20), replies(20, 0.5))
    assert longer.reward[0] > 10 * longer.reward[1]
    assert abs(longer.at_one_length[0]) < 0.15
    assert better.at_one_length[0] == pytest.approx(0.5 / 0.46, rel=0.2)
    assert better.kl == pytest.approx(0.02)
