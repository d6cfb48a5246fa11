import pytest
import torch
from scipy.stats import chisquare

from selfcorrect.engine.builtin import sampling
from selfcorrect.engine.shared.drafts import Draft
from tests.support.tiny import think


def sample(logits, drafts):
    return sampling.sample(logits, torch.as_tensor(sampling.sampling_state(drafts)))


def drafts_by_seed(count):
    return [Draft(0, think("Who?", seed=seed), [1]) for seed in range(count)]


def drafts_by_step(count):
    drafts = [Draft(0, think("Who?"), [1]) for _ in range(count)]
    for step, draft in enumerate(drafts):
        draft.tokens += [1] * step
    return drafts


@pytest.mark.parametrize("make_drafts", [drafts_by_seed, drafts_by_step])
@pytest.mark.parametrize("temperature", [1.0, 2.0])
def test_samples_follow_the_whole_distribution(make_drafts, temperature):
    logits = torch.linspace(-2, 2, 23).roll(7)
    drafts = make_drafts(5000)
    for draft in drafts:
        draft.temperature = temperature
    counts = sample(logits.expand(5000, -1), drafts).bincount(minlength=23)
    assert chisquare(counts, (logits.double() / temperature).softmax(0) * 5000).pvalue > 0.001


def test_sampling_leaves_the_logits_alone():
    logits, drafts = torch.ones(2, 16), drafts_by_seed(2)
    drafts[0].temperature = 2.0
    sample(logits, drafts)
    assert (logits == 1).all()
