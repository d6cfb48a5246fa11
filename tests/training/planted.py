"""Tiny models that have been taught a behaviour, for training to find."""

import random

import torch

from selfcorrect.models.chat.rendering import Chat
from tests.support.tiny import make_model, make_tokenizer


def plant(folder, make_example, steps, learning_rate=3e-3):
    """Plain torch, so that nothing under test has a part in it."""
    model, tokenizer = make_model(num_hidden_layers=2, initializer_range=0.05).train(), make_tokenizer()
    chat, rng = Chat(tokenizer), random.Random(0)
    optimiser = torch.optim.AdamW(model.parameters(), learning_rate)
    schedule = torch.optim.lr_scheduler.LinearLR(optimiser, 1, 0.05, steps)
    for _ in range(steps):
        batch = [make_example(rng).tokens(chat) for _ in range(16)]
        width = max(len(tokens) for tokens, _ in batch)
        inputs = [tokens + [0] * (width - len(tokens)) for tokens, _ in batch]
        labels = [[-100] * start + tokens[start:] + [-100] * (width - len(tokens)) for tokens, start in batch]
        model(torch.tensor(inputs), labels=torch.tensor(labels)).loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1)
        optimiser.step()
        optimiser.zero_grad()
        schedule.step()
    model.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return folder
