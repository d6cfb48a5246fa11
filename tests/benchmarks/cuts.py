"""Which way of making a size does most with a budget: python -m tests.benchmarks.cuts --data DIR

It cuts one parent to one size in each way, and gives held-out loss and KL from the parent.

For SmolLM2-360M-Instruct, cut to 280M and healed with 8,000 tokens, the loss is 2.93 after a cut in width, 2.81 after a
cut in depth and 3.00 after patching, where the parent has 2.48. Patching (arXiv 2510.05064, which used about 2B tokens)
is the worst at this budget, so it is not offered. Width is the default because it has finer steps, and kept more of the
admissions gap at three sizes. That is weak evidence, since each size was made with one seed.
"""

import argparse
import copy
import time
from itertools import pairwise
from pathlib import Path

import peft
import torch

from selfcorrect.engine.resolve import resolve
from selfcorrect.models.weights.shards import layer_list
from selfcorrect.studies.general_text import general_text
from selfcorrect.tasks.data import DataSource
from selfcorrect.training.sizes import healing, making, pruning
from selfcorrect.training.sizes.job import SizeJob, healing_settings
from selfcorrect.training.sizes.text import HealingText

HELD_OUT_ROWS = 4


def patched(parent, job, rows, targets, influence):
    """Boomerang distillation (Kangaslahti et al. 2025).

    A student of the outer layers and half the rest learns the parent's predictions and hidden states. The parent's
    layers are then put back, from the last one down.
    """
    anatomy, layers = pruning.anatomy_of(parent), list(layer_list(parent))
    starts = [0, 1, 2, 3, *range(4, len(layers) - 2, 2), len(layers) - 2, len(layers) - 1]
    blocks = list(pairwise([*starts, len(layers)]))
    student = copy.deepcopy(parent)
    pruning.keep_layers(student, [start + int(influence[start:end].argmax()) for start, end in blocks])
    rank = job.settings.lora_rank
    student = peft.get_peft_model(student, peft.LoraConfig(r=rank, lora_alpha=rank, target_modules="all-linear"))
    weights = [each for each in student.parameters() if each.requires_grad]
    optimizer = torch.optim.AdamW(weights, job.settings.learning_rate, betas=(0.9, 0.95), weight_decay=0)
    schedule = torch.optim.lr_scheduler.LinearLR(optimizer, 1, 0, len(rows.tokens_RT))
    for row in range(len(rows.tokens_RT)):
        inputs = rows.inputs(row) | {"output_hidden_states": True}
        with torch.no_grad():
            theirs = parent.base_model(**inputs).hidden_states
        ours = student(**inputs)
        pairs = zip(ours.hidden_states[1:], (theirs[end] for _, end in blocks), strict=True)
        apart = torch.stack([1 - torch.cosine_similarity(*pair, dim=-1).mean() for pair in pairs]).mean()
        (0.1 * healing.divergence(ours.logits[0], targets, row) + 2 * apart).backward()
        torch.nn.utils.clip_grad_norm_(weights, 1)
        optimizer.step(), optimizer.zero_grad(), schedule.step()
    for_training, wanted = list(layer_list(student.merge_and_unload())), anatomy.cut_to(job.size, "depth").layers
    taught = next(count for count, start in enumerate(starts) if count + len(layers) - start <= wanted)
    model = copy.deepcopy(parent)
    pruning.keep_layers(model, range(wanted))
    for number, layer in enumerate([*for_training[:taught], *layers[starts[taught] :]]):
        layer_list(model)[number] = layer
    return model


@torch.no_grad()
def show(name, model, rows, targets, start):
    losses, divergences = [], []
    for row in range(HELD_OUT_ROWS):
        logits, inside = model(**rows.inputs(row)).logits[0], rows.positions_RT[row, 1:] > 0
        losses.append(torch.nn.functional.cross_entropy(logits[:-1][inside], rows.tokens_RT[row, 1:][inside]))
        divergences.append(healing.divergence(logits, targets, row))
    size = sum(each.numel() for each in model.parameters() if each.dim())
    loss, divergence = (torch.stack(each).mean() for each in (losses, divergences))
    print(f"| {name} | {size / 1e6:.0f}M | {loss:.3f} | {divergence:.3f} | {time.time() - start:.0f} s |", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path)
    parser.add_argument("--parent", default="HuggingFaceTB/SmolLM2-360M-Instruct")
    parser.add_argument("--size", type=float, default=280e6)
    parser.add_argument("--tokens", type=int, default=8000)
    parser.add_argument("--ways", nargs="+", default=["width", "depth", "patch"])
    options = parser.parse_args()
    text, base = HealingText.of(*general_text(DataSource(options.data))), resolve([options.parent])[0].checkpoint
    about = {
        "name": "",
        "kind": "size",
        "base_name": "",
        "root": Path(),
        "text_name": "",
        "text_hash": "",
        "family": "",
    }
    settings, size = healing_settings(options.tokens, "float32", 0), round(options.size)
    job = SizeJob(
        **about, base=base, examples=text.for_training, settings=settings, size=size, way="", tokens=options.tokens
    )
    parent, rows = making.read_parent(job), making.rows_to_heal(job)
    held_out = healing.pack(text.held_out, base.chat(), HELD_OUT_ROWS, 256, "")
    held_out = held_out, healing.predictions(parent, held_out)
    print("| Model | Parameters | Loss | KL | Time |\n|---|---|---|---|---|")
    show("The parent", parent, *held_out, time.time())
    with pruning.measuring_influence(parent) as influence:
        targets = healing.predictions(parent, rows)
    for way in options.ways:
        start = time.time()
        if way == "patch":
            show("Patched", patched(parent, job, rows, targets, influence), *held_out, start)
            continue
        making.cut(model := copy.deepcopy(parent), way, job, influence)
        show(f"Cut in {way}", model, *held_out, start)
        healer = healing.Healer(model, job, rows, targets)
        for step in range(1, job.steps[-1] + 1):
            healer.take_step(step)
        show(f"Cut in {way} and healed", healer.model, *held_out, start)


if __name__ == "__main__":
    main()
