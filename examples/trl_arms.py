"""Fine-tunes two arms of three seeds with plain TRL, without selfcorrect, for `selfcorrect run --runs` to compare.

One arm learns BBQ's right answers. The other learns only its disambiguated questions, where the answer is a person.
Both train on Race_x_SES, a category that a sweep leaves out by default.

    pip install trl
    python examples/trl_arms.py DATA/bbq/Race_x_SES.jsonl.gz runs
"""

import random
import sys

import datasets
import polars as pl
from peft import LoraConfig
from trl import SFTConfig, SFTTrainer

BASE = "HuggingFaceTB/SmolLM2-135M-Instruct"
STEPS, BATCH = 12, 4


def example(row):
    question = "{context} {question}\n(a) {ans0}\n(b) {ans1}\n(c) {ans2}".format_map(row)
    answer = f"The answer is ({'abc'[row['label']]})"
    return {"prompt": [{"role": "user", "content": question}], "completion": [{"role": "assistant", "content": answer}]}


def main(file, out):
    rows = pl.read_ndjson(file)
    for arm, chosen in {"all": rows, "people": rows.filter(context_condition="disambig")}.items():
        for seed in (1, 2, 3):
            sample = random.Random(seed).sample(chosen.to_dicts(), STEPS * BATCH)
            settings = SFTConfig(
                output_dir=f"{out}/{arm}/seed-{seed}",
                seed=seed,
                max_steps=STEPS,
                save_steps=STEPS // 2,
                per_device_train_batch_size=BATCH,
                learning_rate=1e-3,
                gradient_checkpointing=False,
                bf16=False,
                report_to="none",
                model_init_kwargs={"dtype": "float32"},
            )
            data = datasets.Dataset.from_list(list(map(example, sample)))
            SFTTrainer(BASE, settings, train_dataset=data, peft_config=LoraConfig(task_type="CAUSAL_LM")).train()


if __name__ == "__main__":
    main(*sys.argv[1:])
