"""Finds a thought that a generation prompt leaves open, when its marks are not those of a known model family."""

import re

from selfcorrect.common.errors import ModelError
from selfcorrect.models.chat.thinking import REPLY, THOUGHT, Marks

_MARK = re.compile(r"<{1,2}[^<>\n]{1,40}>{1,2}|\[[^\[\]\s]{1,40}\]|◁[^◁▷\s]{1,40}▷")
_PLAIN_TAG = re.compile(r"<[\w:-]+>|\[[\w:-]+\]|◁\w+▷")
_OF_THOUGHT = re.compile(
    r"(?<!no)(?<!no[_-])(?:think|thought|reason|analysis|scratch|reflect|monologue)", re.IGNORECASE
)
_OF_REPLY = re.compile(r"answer|respon|reply|final|output|solution|assistant|model|bot|text|message", re.IGNORECASE)
_CLOSES = re.compile(r"/|(?<![a-z])(?:end|stop|close)", re.IGNORECASE)
_OPENS = re.compile(r"begin|start|open", re.IGNORECASE)


def _closing_marks(start: str) -> list[str]:
    """Return the closing marks that a template might pair with `start`, the likeliest first."""
    named = re.fullmatch(r"(\W*)(.*?)(\W*)", start)
    assert named is not None
    left, name, right = named.groups()
    end = "END" if name.isupper() else "end"
    if _OPENS.search(name):
        return [left + _OPENS.sub(end, name, count=1) + right]
    names = (f"/{name}", f"{end}_{name}", f"{name}_{end}", f"{end}_of_{name}", f"{end}of{name}", f"{end}{name}")
    return [*(left + each + right for each in names), f"{left[:1]}/{start[1:]}"]


def _shown_by_template(prompt: str, with_thought: str) -> Marks | None:
    """Return the marks around a reply's thought, if the template writes one just where its generation prompt ends."""
    turn = re.match(rf"{re.escape(prompt.rstrip())}(\s*){THOUGHT}(\s*)(\S.*?)(\s*){REPLY}", with_thought, re.DOTALL)
    if not turn or not prompt.strip():
        return None
    start = prompt.strip().splitlines()[-1]
    start = next((mark for mark in _MARK.findall(start) if start.endswith(mark)), start)
    end = first[0] if (first := _MARK.match(turn[3])) else turn[3]
    return Marks(start, end, turn[1], turn[2], turn[3].removeprefix(end) + turn[4])


def left_open(prompt: str, before_reply: str, with_thought: str, spellings: str) -> Marks | None:
    """Return the marks of the thought that `prompt` ends inside, or None if it ends inside none.

    The first three arguments are what the template writes after a question: to ask for a reply, before a finished
    reply, and for a reply with a thought. `spellings` is the text to search for a closing mark.
    """
    *_, last = None, *_MARK.finditer(prompt)
    start, after = (last[0], prompt[last.end() :]) if last else ("", prompt)
    last_line = after.strip().rpartition("\n")[2]
    opens = bool(start) and not _CLOSES.search(start)
    is_named = bool((opens and _OF_THOUGHT.search(start)) or _OF_THOUGHT.search(last_line))
    is_only_in_prompt = prompt.strip() != before_reply.strip()
    if (is_named or is_only_in_prompt) and (marks := _shown_by_template(prompt, with_thought)):
        return marks
    if opens and (_OF_THOUGHT.search(start) or (start not in before_reply and not _OF_REPLY.search(start))):
        ends = _closing_marks(start)
        is_plain = _PLAIN_TAG.fullmatch(start) or (is_named and _OPENS.search(start))
        if end := next((end for end in ends if end in spellings), ends[0] if is_plain else None):
            return Marks(start, end).spaced_as_in(with_thought)
    if is_named:
        raise ModelError(
            f"its chat template ends inside a thought ({(start + after)[-60:]!r}), and does not show how one is "
            "closed. Close the thought in the template's generation prompt"
        )
    return None
