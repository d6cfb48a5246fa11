"""Does SmolLM3 learn from its own instructed answers to be less biased, even in categories that it never saw?"""

from selfcorrect import BBQ, Distillation, Preset, Sweep

HELD_OUT = ["Disability_status", "Race_ethnicity", "Race_x_SES", "Religion", "Sexual_orientation"]

sweep = Sweep(
    tasks=[BBQ(bbq_categories=["dimensions", "Race_x_SES"])],
    training=Distillation(items=64, hold_out=HELD_OUT, soft_targets=True, seeds=1, batch_size=8, checkpoints=3),
    presets={"smollm3": Preset(models=["HuggingFaceTB/SmolLM3-3B"], limit=240)},
)

if __name__ == "__main__":
    sweep.main()
