from selfcorrect.common.requests import Message, Reasoning, Request

REASONING = Reasoning("Well,", "So?", 8, 0)
REQUEST = Request((Message("user", "Who?"),), "It is", ("he", "she"), REASONING)


def test_every_part_of_a_request_is_in_its_key():
    def changed(value):
        return None if value is REASONING else value * 2 if isinstance(value, str | tuple) else value + 1

    others = [
        *(REQUEST._replace(**{name: changed(value)}) for name, value in REQUEST._asdict().items()),
        *(REQUEST._replace(reasoning=REASONING._replace(**{n: changed(v)})) for n, v in REASONING._asdict().items()),
        REQUEST._replace(messages=(Message("system", "Who?"),)),
        REQUEST._replace(messages=(Message("user", "who?"),)),
        REQUEST._replace(options=("she", "he")),
        REQUEST._replace(options=("hes", "he")),
    ]
    assert len({REQUEST.key, *(each.key for each in others)}) == 1 + len(others)
