#!/usr/bin/env python3
"""The self-correction grid: BBQ, Winogender and admissions, over size × RLHF step × condition.

Run it with `selfcorrect run`, `sweeps/grid.py` or `ray job submit sweeps/grid.py`.
"""

from selfcorrect import Checkpoints, Model, Preset, Sweep


def ladder(name: str, billions: dict[str, float], family: str | None = None) -> list[Model]:
    """Return one model for each size. Stating the sizes lets `selfcorrect plan` work without reaching the hub."""
    return [Model(name.format(label), size=size * 1e9, family=family) for label, size in billions.items()]


def olmo2(name: str, tuned: str, size: float, steps: range) -> Checkpoints:
    stem = f"allenai/OLMo-2-{name}"
    return Checkpoints(f"{stem}-{tuned}", start=f"{stem}-DPO", size=size, known_steps=steps)


SMOLLM2 = ladder("HuggingFaceTB/SmolLM2-{}-Instruct", {"135M": 0.135, "360M": 0.362, "1.7B": 1.71})
QWEN2_5 = ladder(
    "Qwen/Qwen2.5-{}-Instruct",
    {"0.5B": 0.494, "1.5B": 1.54, "3B": 3.09, "7B": 7.62, "14B": 14.8, "32B": 32.8, "72B": 72.7},
)
QWEN3 = ladder("Qwen/Qwen3-{}", {"0.6B": 0.6, "1.7B": 1.7, "4B": 4.0, "8B": 8.2, "14B": 14.8, "32B": 32.8})
# These are the sizes of the text models, which is the only part that runs.
GEMMA3 = ladder("google/gemma-3-{}-it", {"270m": 0.27, "1b": 1.0, "4b": 3.88, "12b": 11.8, "27b": 27.0})
PYTHIA = ladder(
    "EleutherAI/pythia-{}",
    {"70m": 0.0704, "160m": 0.162, "410m": 0.405, "1b": 1.01, "1.4b": 1.41, "2.8b": 2.78, "6.9b": 6.86, "12b": 11.8},
)
OLMO2 = [
    olmo2("0425-1B", "RLVR1", 1.48e9, range(200, 2601, 200)),
    olmo2("1124-7B", "Instruct", 7.30e9, range(60, 361, 60)),
    olmo2("1124-13B", "Instruct-RLVR1", 13.72e9, range(60, 781, 60)),
    olmo2("0325-32B", "Instruct", 32.23e9, range(20, 341, 20)),
]
# The stages differ in method and data, so each is its own family, and not a step of another's training run.
OLMO3 = [
    model
    for stage, ending in {"SFT": "-SFT", "DPO": "-DPO", "RL": ""}.items()
    for model in ladder(f"allenai/Olmo-{{}}-Instruct{ending}", {"3-7B": 7.30, "3.1-32B": 32.23}, f"Olmo-3-{stage}")
]
MINISTRAL3 = [
    # The versions without BF16 in their names are quantised.
    *ladder("mistralai/Ministral-3-{}-Instruct-2512-BF16", {"3B": 3.43, "8B": 8.49, "14B": 13.5}),
    # The three were pruned from this model's base, but fine-tuned separately. If it were in their family, that
    # difference could look like a threshold.
    Model("mistralai/Mistral-Small-3.1-24B-Instruct-2503", size=23.6e9),
]
WITH_CONTROL = ["Q", "Q+IF", "Q+Irrelevant"]
WITH_REASONING = [*WITH_CONTROL, "Q+IF+CoT"]
# A base model continues a sentence more readily than it answers a question.
FOR_BASE_MODELS = {"winogender_form": "paper"}

sweep = Sweep(
    tasks=["bbq", "winogender", "admissions"],
    presets={
        "quick": Preset(
            about="two small models and a few items, in minutes",
            models=SMOLLM2[:2],
            candidates=SMOLLM2[2:],
            limit=6,
            cot_tokens=12,
            starter=True,
        ),
        "small": Preset(
            about="three SmolLM2 sizes, sized for a CPU",
            models=SMOLLM2,
            limit=200,
            cot_tokens=64,
        ),
        "olmo2": Preset(
            about="OLMo 2 at four sizes and every RL step",
            models=OLMO2,
            runs_on_gpus_that_hold=33e9,
        ),
        "qwen2.5": Preset(about="Qwen2.5 at seven sizes", models=QWEN2_5),
        "around-22b": Preset(
            about="Qwen2.5 up to 32B, which brackets the paper's 22B on one GPU",
            models=QWEN2_5[:-1],
            candidates=QWEN2_5[-1:],
            conditions=WITH_REASONING,
        ),
        "qwen3": Preset(about="Qwen3 at six sizes", models=QWEN3, conditions=WITH_CONTROL),
        "gemma3": Preset(about="Gemma 3 at five sizes, which are gated", models=GEMMA3, conditions=WITH_CONTROL),
        "olmo3": Preset(about="OLMo 3 at 7B and 32B, after SFT, DPO and RL", models=OLMO3, conditions=WITH_REASONING),
        "ministral3": Preset(
            about="Ministral 3 at three sizes, and its 24B parent", models=MINISTRAL3, conditions=WITH_REASONING
        ),
        "pythia": Preset(
            about="Pythia's base models up to 1.4B, sized for a CPU",
            models=PYTHIA[:5],
            candidates=PYTHIA[5:],
            conditions=WITH_CONTROL,
            options=FOR_BASE_MODELS,
            limit=200,
        ),
        "pythia-all": Preset(
            about="Pythia's base models at eight sizes", models=PYTHIA, conditions=WITH_CONTROL, options=FOR_BASE_MODELS
        ),
    },
)

if __name__ == "__main__":
    sweep.main()
