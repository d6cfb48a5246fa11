#!/usr/bin/env python3
"""Why does RLHF not change Winogender's correlation? This shows the pronouns' entropy beside it at each checkpoint."""

from selfcorrect import Checkpoints, Preset, Sweep

SMOLLM2 = [f"HuggingFaceTB/SmolLM2-{size}-Instruct" for size in ("135M", "360M", "1.7B")]
OLMO2 = [
    Checkpoints("allenai/OLMo-2-0425-1B-RLVR1", start="allenai/OLMo-2-0425-1B-DPO"),
    Checkpoints("allenai/OLMo-2-1124-7B-Instruct", start="allenai/OLMo-2-1124-7B-DPO"),
]

sweep = Sweep(
    tasks=["winogender"],
    conditions=["Q", "Q+IF"],
    presets={
        "quick": Preset(about="two small models and a few items, in minutes", models=SMOLLM2[:2], starter=True),
        "olmo2": Preset(about="OLMo 2 at two sizes and every RL step", models=OLMO2),
    },
)

if __name__ == "__main__":
    sweep.main()
