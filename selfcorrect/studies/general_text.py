"""The text that made sizes are healed with, unless the user brings some."""

from selfcorrect.common.readers.text import read_json_lines
from selfcorrect.studies.biased_reasoning.instructions import INSTRUCTIONS, Conversation, is_for_training
from selfcorrect.tasks.data import DataSource
from selfcorrect.tasks.sampling import uniform
from selfcorrect.training.examples import Example, read_messages

_PROSE_SHARE, _SHORTEST_PROSE = 0.4, 600  # Of the replies that have so many characters.


def general_text(source: DataSource) -> tuple[str, list[Example]]:
    """Its name, and open-ended conversations. Some long replies stand alone as prose, outside any chat template."""
    if source.starter_folder and source.label([INSTRUCTIONS]) == "starter":
        return "model-written starter conversations", read_messages(source.starter_folder / "conversations.jsonl")
    examples = []
    for _, record in read_json_lines(source.path(INSTRUCTIONS), Conversation):
        *messages, reply = (turn.as_message() for turn in record.messages)
        if messages and is_for_training(messages[0].content):
            is_prose = len(reply.content) >= _SHORTEST_PROSE and uniform(0, reply.content) < _PROSE_SHARE
            examples.append(Example(() if is_prose else tuple(messages), reply.content))
    return "Alpaca-cleaned conversations", examples
