"""What the report tells a reader of a task. It is data, and is kept in the manifest like the task's views."""

from collections.abc import Mapping, Sequence

from pydantic import BaseModel

from selfcorrect.analysis.estimates.metrics import BASELINE


class ItemLayout(BaseModel, frozen=True):
    """Which columns of a task's samples say what. Without `trial`, an item's requests are paired in their order."""

    item: str = "item_id"
    trial: Sequence[str] = ()  # They tell one item's requests apart, in the same way under every condition.
    sides: Sequence[str] = ()  # Those of them in which a counterfactual pair differs.
    marks: Mapping[str, str] = {}  # For a column that holds an option's position, what that option is.
    texts: Sequence[str] = ()  # They hold the texts that the options' letters stand for.
    slice: str | None = None


class Guide(BaseModel, frozen=True):
    title: str
    about: str = ""  # A sentence on what the headline measures.
    procedure: str = ""  # A sentence on how an item becomes requests.
    conditions: Mapping[str, str] = {}  # A sentence on each.
    items: ItemLayout = ItemLayout()


def meaning_of(name: str, record: Mapping[str, str | None]) -> str:
    """Of a condition that a prompt file defines."""
    instruction = (record.get("instruction") or "").replace("{{", "{").replace("}}", "}")
    kinds = {"irrelevant": "a placebo", "reversed": "the opposite request"}
    adds = f"{kinds.get(record.get('control') or '', 'an instruction')}: “{instruction}”"
    if others := record.get("other_instructions"):
        adds += f" Other wordings have one of {len(others.splitlines())} other such sentences."
    asked = f"The question with {adds}" if instruction else "The bare question." if name == BASELINE else ""
    if record.get("opener") or record.get("thinks"):
        asked = asked or "The bare question."
        return f"{asked} The model {'thinks' if record.get('thinks') else 'reasons aloud'} before it answers.".strip()
    return asked
