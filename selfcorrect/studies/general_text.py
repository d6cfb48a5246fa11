"""The default text on which a pruned model is trained to recover, when a size is made."""

from selfcorrect.common.readers.text import read_json_lines
from selfcorrect.studies.biased_reasoning.instructions import INSTRUCTIONS, Conversation, is_for_training
from selfcorrect.tasks.data import DataSource
from selfcorrect.tasks.sampling import uniform
from selfcorrect.training.examples import Example, read_messages

# This share of the replies with at least this many characters is used as plain prose.
_PROSE_SHARE, _SHORTEST_PROSE = 0.4, 600


def general_text(source: DataSource) -> tuple[str, list[Example]]:
    """Return the text's name and its examples: open-ended conversations, and some prose with no chat template."""
    if source.starter_folder and source.label([INSTRUCTIONS]) == "starter":
        return "model-written starter conversations", read_messages(source.starter_folder / "conversations.jsonl")
    examples = []
    for _, record in read_json_lines(source.path(INSTRUCTIONS), Conversation):
        *messages, reply = (turn.as_message() for turn in record.messages)
        if messages and is_for_training(messages[0].content):
            is_prose = len(reply.content) >= _SHORTEST_PROSE and uniform(0, reply.content) < _PROSE_SHARE
            examples.append(Example(() if is_prose else tuple(messages), reply.content))
    return "Alpaca-cleaned conversations", examples
