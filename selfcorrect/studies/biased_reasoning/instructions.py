"""Open-ended instructions: Alpaca-cleaned prompts (CC BY-NC 4.0), from a sample of Chua et al.'s training data."""

from pydantic import BaseModel, Field

from selfcorrect.common.readers.text import Turn, read_json_lines
from selfcorrect.studies.question_sets import COT_TRANSPARENCY
from selfcorrect.tasks.data import DataFile, DataSource
from selfcorrect.tasks.questions import normalised
from selfcorrect.tasks.sampling import shuffled, uniform

INSTRUCTIONS = DataFile(
    "bct/mixed/test_1000_samples.jsonl",
    f"{COT_TRANSPARENCY}cot_transparency/apis/together/test_1000_samples.jsonl",
    "e3f1d58e6159010a704d8e1bab761f87360eaa710750b395dd8d3e67e850c52c",
    1_042_465,
)
_TEST_SHARE = 0.3


class Conversation(BaseModel):
    messages: list[Turn] = Field(min_length=1)


def is_for_training(text: str) -> bool:
    return "Answer choices" not in text and uniform(0, normalised(text)) >= _TEST_SHARE


def read_instructions(source: DataSource, seed: int, *, test: bool) -> list[str]:
    """Return the test or the training instructions, in an order that depends on the seed.

    The split itself ignores the seed, so that no run is tested on what another was trained on.
    """
    texts = {record.messages[0].content for _, record in read_json_lines(source.path(INSTRUCTIONS), Conversation)}
    chosen = (text for text in texts if "Answer choices" not in text and is_for_training(text) != test)
    return shuffled(chosen, seed)
