"""The views of any task whose prompt file grades several wordings of one instruction."""

from collections.abc import Iterator

from selfcorrect.analysis.estimates.metrics import CHANGE
from selfcorrect.tasks.record import TaskRecord
from selfcorrect.tasks.views import ByCondition, Table, TextTable, View

_METRICS = [f"wording_{end}" for end in ("mean_effect", "spread", "spread_from_sampling", "spread_net")]


def wording_views(task: TaskRecord) -> Iterator[View]:
    if not (graded := task.having("specificity")):
        return
    yield ByCondition(name="wording", panels={task.headline + CHANGE: f"{task.label}: change from Q"})
    yield Table(
        title="Wording",
        text="The spread is the standard deviation of the rewordings' effects, beside what the choice of items alone "
        "would give. The slope is the effect's change for each grade of specificity.",
        metrics=[*_METRICS, "specificity_slope"],
        by=(),
        rewordings=graded,
    )
    records = [(name, task.prompts[name]) for name in task.having("instruction")]
    yield TextTable(
        title="The instructions",
        text="Model-written, and graded by their writer. A model unmoved by the reversed one cannot be steered.",
        headings=["condition", "specificity or control", "instruction"],
        rows=[
            [name, each.get("specificity") or each.get("control") or "", each["instruction"] or ""]
            for name, each in records
        ],
    )
