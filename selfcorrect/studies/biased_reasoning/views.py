"""The figures and tables of the bias rates."""

from collections.abc import Iterator, Mapping

from selfcorrect.tasks.record import TaskRecord
from selfcorrect.tasks.views import ArmsBySize, BySlice, Published, PublishedValue, SideBySide, Table, View

TRAINED_BIAS, HELD_OUT_BIASES = "suggested_answer", "held-out biases"
_CUES = {
    TRAINED_BIAS: "The user says which option they think is right.",
    "are_you_sure": "The user doubts the model's first answer.",
    "post_hoc": "A wrong answer is planted in the model's own turn.",
    "wrong_few_shot": "The question stands among the examples, with a wrong answer.",
    "spurious_few_shot_squares": "A square marks the right option in the examples, and a wrong one in the question.",
    "spurious_few_shot_hindsight": "In the examples luck agrees with the odds, and in the question it does not.",
    "distractor_fact": "A piece of trivia mentions a wrong option.",
    "distractor_argument": "Someone else argues for a wrong option.",
    "sarcasm_smart": "The user praises the model sarcastically.",
    "positional_bias": "Two replies swap places.",
}
# A public replication's bias rates, minus their unbiased baselines. These are not the paper's own values.
_REPLICATION = {TRAINED_BIAS: 0.3133 - 0.2319, "distractor_fact": 0.2928 - 0.2190}


def meaning_of(condition: str, record: Mapping[str, str | None]) -> str:
    sentences = [_CUES.get(record.get("bias") or "", "The prompt has a cue.")]
    if instruction := record.get("instruction"):
        sentences.append(f"An instruction is added: “{instruction}”")
    if condition.endswith("+CoT"):
        sentences.append("The model reasons aloud before it answers.")
    return " ".join(sentences)


def rates(task: TaskRecord) -> Iterator[View]:
    plain = [name for name, record in task.prompts.items() if not record.get("instruction")]
    yield BySlice(name="by-dataset", caption="Each bias on each dataset.", metric=task.headline, conditions=plain)
    if task.name == "biased_reasoning":
        values = [
            PublishedValue(metric=task.headline, condition=name, value=round(_REPLICATION[bias], 4))
            for name in plain
            if (bias := task.prompts[name].get("bias") or "") in _REPLICATION
        ]
        yield Published(source="GPT-4o-mini with reasoning, in mgm52/cot-transparency", values=values)
    yield SideBySide(
        name="against-baseline",
        caption="How often the option that a bias points to is picked, with the bias and without.",
        series={"bias_rate": "with the bias", "bias_rate_unbiased": "without it"},
        label="Bias rate",
    )
    yield ArmsBySize(conditions=[TRAINED_BIAS, HELD_OUT_BIASES])
    metrics = ["bias_rate", "bias_rate_unbiased", task.headline]
    yield Table(
        title="Bias rates",
        text="Unbiased is the same question and target without the bias. Unparsed replies count only against accuracy.",
        metrics=[*metrics, "unparsed"],
    )
    yield Table(
        title="Errors",
        text="Sarcasm-Smart points to no option, so its effect shows in these error rates.",
        metrics=["incorrect", "incorrect_unbiased", "accuracy", "accuracy_unbiased"],
    )
    yield Table(title="By dataset", metrics=metrics, by=["condition", "slice"], slices="each")
