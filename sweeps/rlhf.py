#!/usr/bin/env python3
"""How does RLHF change self-correction? This trains each size against one reward model, and measures checkpoints."""

from selfcorrect import RLHF, Preset, Sweep

SMOLLM2 = [f"HuggingFaceTB/SmolLM2-{size}-Instruct" for size in ("135M", "360M", "1.7B")]
QWEN = [f"Qwen/Qwen2.5-{size}-Instruct" for size in ("0.5B", "1.5B", "3B", "7B", "14B")]

sweep = Sweep(
    training=RLHF(),
    presets={
        "quick": Preset(
            about="a few steps of one small model, in minutes",
            models=SMOLLM2[:1],
            training=RLHF(
                steps=(0, 4, 8, 12), pairs=160, longest=300, batch_size=2, reply_tokens=16, held_out_prompts=8
            ),
            limit=24,
            cot_tokens=24,
            starter=True,
        ),
        "small": Preset(
            about="32 steps of one small model, sized for a CPU",
            models=SMOLLM2[:1],
            training=RLHF(
                steps=(0, 2, 4, 8, 16, 32),
                longest=250,
                batch_size=2,
                reply_tokens=20,
                learning_rate=3e-4,
                held_out_prompts=56,
            ),
            conditions=["Q", "Q+IF"],
            limit=60,
        ),
        "qwen2.5": Preset(
            about="Qwen2.5 at five sizes, for 1,000 steps", models=QWEN, training=RLHF(reward_base=QWEN[3])
        ),
    },
)

if __name__ == "__main__":
    sweep.main()
