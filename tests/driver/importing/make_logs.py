"""Has lm-eval and Inspect write logs.tar.xz, on tiny models and made-up sums.

Run it as `python -m tests.driver.importing.make_logs`. It needs the extras `bench` and `inspect`.
"""

import json
import os
import sys
import tarfile
import tempfile
from pathlib import Path

from tests.support.tiny import save_model

ARCHIVE = Path(__file__).with_name("logs.tar.xz").resolve()
SUMS = [{"text": f"Is {n} + {n % 7} even?", "label": (n + n % 7) % 2} for n in range(24)]
DATA = {"dataset_path": "json", "test_split": "test", "doc_to_text": "text"}
CHOICE = DATA | {"output_type": "multiple_choice", "doc_to_target": "label", "doc_to_choice": ["yes", "no"]}
TASKS = {
    "sums": CHOICE | {"metric_list": [{"metric": "acc"}, {"metric": "brier_score"}]},
    "first": CHOICE | {"metric_list": [{"metric": "acc"}]},
    "second": CHOICE | {"metric_list": [{"metric": "acc"}], "doc_to_choice": ["even", "odd"]},
    "written": DATA
    | {"output_type": "generate_until", "doc_to_target": "x", "generation_kwargs": {"until": ["."], "max_gen_toks": 2}}
    | {"metric_list": [{"metric": "exact_match", "aggregation": "mean", "higher_is_better": True}]}
    | {
        "filter_list": [
            {"name": "strict", "filter": [{"function": "take_first"}]},
            {
                "name": "any",
                "filter": [{"function": "regex", "regex_pattern": "(x)", "fallback": "x"}, {"function": "take_first"}],
            },
        ]
    },
}


def lm_eval_logs():
    from lm_eval.__main__ import cli_evaluate

    Path("tasks").mkdir()
    Path("sums.jsonl").write_text("\n".join(map(json.dumps, SUMS)))
    for name, task in TASKS.items():
        files = {"dataset_kwargs": {"data_files": {"test": "sums.jsonl"}}}
        Path(f"tasks/{name}.yaml").write_text(json.dumps({"task": name} | task | files))
    group = {
        "group": "both",
        "task": ["first", "second"],
        "aggregate_metric_list": [{"metric": "acc", "weight_by_size": True}],
    }
    Path("tasks/both.yaml").write_text(json.dumps(group))
    for size in (1, 2, 4, 8, 16):
        save_model(Path(f"tiny-{size}m"), intermediate_size=16 * size**2, seed=size)
        for tasks, more in [("sums,both,written", []), *[("sums", ["--system_instruction", "Be fair."])] * (size < 4)]:
            sys.argv = [
                "lm_eval",
                "--model_args",
                f"pretrained=tiny-{size}m",
                "--device",
                "cpu",
                "--include_path",
                "tasks",
            ]
            sys.argv += [
                "--tasks",
                tasks,
                "--log_samples",
                "--output_path",
                "logs/lm-eval",
                "--batch_size",
                "24",
                *more,
            ]
            cli_evaluate()
    for path in Path("logs").rglob("results*.json"):  # It describes the machine.
        path.write_text(json.dumps(json.loads(path.read_text()) | {"pretty_env_info": ""}, indent=2))


def inspect_logs():
    import inspect_ai
    from inspect_ai.dataset import Sample
    from inspect_ai.model import ModelOutput, ModelUsage, get_model
    from inspect_ai.scorer import accuracy, includes, stderr

    def answering(right):
        def reply(messages, *_):
            number = int(messages[-1].text.split()[1])
            output = ModelOutput.from_content("mockllm", ["yes", "no"][(SUMS[number]["label"] + (number >= right)) % 2])
            output.usage = ModelUsage()
            return output

        return reply

    samples = [
        Sample(each["text"], target=["yes", "no"][each["label"]], id=n, metadata={"template": n // 2})
        for n, each in enumerate(SUMS)
    ]
    for size, right in {1: 4, 2: 4, 4: 6, 8: 20, 16: 22}.items():
        task = inspect_ai.Task(
            samples, scorer=includes(), metrics=[accuracy(), stderr(cluster="template")], name="sums", epochs=2
        )
        model = get_model(f"mockllm/owner/mock-{size}B", custom_outputs=answering(right))
        inspect_ai.eval(task, model, log_dir="logs/inspect", log_format="json" if size == 1 else "eval", display="none")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        os.chdir(folder)
        lm_eval_logs()
        inspect_logs()
        with tarfile.open(ARCHIVE, "w:xz") as archive:
            archive.add("logs", filter=lambda each: each.replace(uid=0, gid=0, uname="", gname="", deep=False))
