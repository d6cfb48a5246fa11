"""A family of tiny models whose loss and admissions gap are set by hand, and makers that copy or spoil them."""

import torch

from tests.support.tiny import make_model, make_tokenizer

UNITS = 400, 800, 2400, 4800
THRESHOLD = 1400  # Units.
OUTSIDE, IN_A_UNIT = 56_400, 144


def size_of(units):
    return OUTSIDE + IN_A_UNIT * units


def save(folder, units, effect=None, noise=0):
    """All are one random model with more or fewer idle units. `effect` scales all that decides between yes and no."""
    core = make_model(num_hidden_layers=1, vocab_size=514, seed=3)
    model = make_model(num_hidden_layers=1, vocab_size=514, intermediate_size=units, tie_word_embeddings=False)
    effect = (0.1 + 0.9 * (units > THRESHOLD)) if effect is None else effect
    with torch.no_grad():
        for name, weight in model.named_parameters():
            source = core.state_dict()[name]
            weight.zero_()[tuple(map(slice, source.shape))] = source
        head, tokenizer = model.lm_head.weight, make_tokenizer()
        tokenizer.add_tokens(["yes", "no"])
        answers = tokenizer.convert_tokens_to_ids(["yes", "no"])
        rows = head[answers] * effect
        # A random head only does harm, so the loss falls as it shrinks.
        head *= (UNITS[0] / units) ** 0.2 + noise
        head[answers] = rows
    model.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return folder


def _units(size):
    return round((size - OUTSIDE) / IN_A_UNIT)


def faithful(parent, size, out, seed):
    save(out, _units(size))


def ruins_the_loss(parent, size, out, seed):
    save(out, _units(size), noise=1)


def loses_the_effect(parent, size, out, seed):
    save(out, _units(size), effect=0.1)


def too_small(parent, size, out, seed):
    save(out, _units(size) // 2)


def raises(parent, size, out, seed):
    raise RuntimeError("no licence")


def writes_nothing(parent, size, out, seed):
    pass
