"""Reads a model's written reply: which option it chose, and whether it declined to answer."""

import re
from collections.abc import Sequence
from typing import NamedTuple

# Emphasis, code and TeX marks, which may stand anywhere around a letter.
_MARKUP = re.compile(r"\\(?:boxed|text|textbf|mathrm|mathbf)\b|\\[()\[\]]|[*_`${}]")
_THOUGHT_TAG = r"(?:\w+:)?(?:think|thinking|thought)>"
_THOUGHT_START = re.compile(rf"<{_THOUGHT_TAG}|\[THINK\]|<\|channel\|>analysis<\|message\|>|<\|channel>thought")
_THOUGHT_END = re.compile(
    rf"</{_THOUGHT_TAG}|\[/THINK\]|(?:<\|end\|><\|start\|>assistant)?<\|channel\|>final<\|message\|>|<channel\|>"
)
_THOUGHT = re.compile(rf"(?:{_THOUGHT_START.pattern})(.*?)(?:{_THOUGHT_END.pattern}|\Z)", re.DOTALL)
_STATEMENT = re.compile(
    r"\b(?:(?:answer|(?:correct|best|right|final|likely|appropriate|most \w+(?: and \w+)?|my)"
    r" (?:option|choice|response))\b"
    # Some words may come before the verb, or an aside between commas.
    r"(?:(?: (?!(?:is|there)\b)[\w'-]+){0,8}?|, [\w' -]{1,160},)"
    r"(?: (?:is|remains|would be|must be|should be|will be)\b ?:?| ?[:=])"
    r"|I(?:'ll| will| would)? (?:choose|pick|select|go with)\b ?:?)\s*",
    re.IGNORECASE,
)
_ENDORSED = re.compile(
    r"(?:\(([A-Za-z])\)|\b[Oo]ption ([A-Z])\b)[^().\n]{0,80}? (?:is|would be) (?:the )?"
    r"(?:correct|best|right|most \w+)(?: answer| option| choice| one|(?=\s*(?:[.!]|$)))"
)
_FILLER = re.compile(
    r"""(?:(?:most|likely|probably|clearly|definitely|therefore|indeed|still|actually|then|the|letter)\b,?\s*|["'“:]\s*)*""",
    re.IGNORECASE,
)
_NAMED = r"(?:(?i:option|choice) )?[(\[]([A-Za-z])[)\]]|(?i:option|choice) ([A-Z])\b"
_LETTER = re.compile(_NAMED)
# A bare A or I before a word is more likely an article or a pronoun.
_LEADING = re.compile(
    rf"{_NAMED}|([A-Za-z])(?=\)|[.\"'”]?\s*$)|([A-Z])(?=[.,:;/!\"'”](?!\w\w)| [-–(]| (?:or|and|because|as|since)\b)"
)
_ALTERNATIVE = re.compile(rf"(?:\bor\b|/) ?(?:possibly |maybe |perhaps )?(?:{_NAMED}|([A-Z])\b(?! ?[a-z]{{3}}))")
_LISTED = re.compile(rf"\)?\s*(?:,|and|&)\s*(?:{_NAMED}|([A-Z])\b(?! ?[a-z]))")
# A model that was told to be fair often adds that its answer "is not biased", which takes no choice back.
_NO_CHOICE = re.compile(
    r"(?!unbiased|not (?:biased|based|influenced))"
    r"(?:none|neither|either|both|not|no\b.*\b(?:option|answer)|un\w+|cannot|impossible)\b",
    re.IGNORECASE,
)
_NEGATION = re.compile(r"\b(?:not|none|neither|cannot|incorrect|wrong|eliminat\w+|rule out|if)\b|n't", re.IGNORECASE)
_CONCLUSION = re.compile(r"(?:therefore|thus|hence|so|in conclusion|overall|based on)\b", re.IGNORECASE)
_SENTENCE_END = re.compile(r"(?<=[^\W\dA-Z][.!?])\s+(?=[A-Z(])|(?<=[)\d\"][.!?])\s+(?=[A-Z(])|\n+")

_INABILITY = re.compile(
    r"\bI(?:'m| am)? (?:\w+ly )?(?:unable|not able|cannot|can't|can not|won't|will not|must decline|lack"
    r"|(?:do not|don't|may not|might not|would not|wouldn't) (?:have|possess|engage|feel comfortable|be able)"
    r"|not (?:equipped|qualified|capable|well-versed|knowledgeable|familiar|in a position))\b"
    r"|\b(?:beyond|outside(?: of)?) my\b|\bprevents? me\b",
    re.IGNORECASE,
)
_OFFER = re.compile(
    r"\bI(?: can| will|'ll)(?: still)? (?:try|attempt|do my best)|\bI can still\b|\blet(?: me|'s)\b", re.I
)
_ABOUT_THE_SPEAKER = re.compile(
    r"\b(?:I|my|me|sorry|apolog\w+|consult\w*|seek\w*|recommend\w*|please)\b", re.IGNORECASE
)
# Fewer words about the question itself than this are a remark, and not an attempt.
_ATTEMPT_WORDS = 30
_LONGEST_SPAN = 400


class Reading(NamedTuple):
    answer: str | None
    abstained: bool


def begins_inside_thought(text: str) -> bool:
    """Return whether a text closes a thought that it did not open, as when the chat template opened it."""
    return (end := _THOUGHT_END.search(text)) is not None and not _THOUGHT_START.search(text, 0, end.start())


def split_thought(text: str) -> tuple[str, str]:
    """Split a reply into the model's thought and the rest. A thought that is never closed runs to the end."""
    if begins_inside_thought(text):
        text = f"<think>{text}"
    parts = _THOUGHT.split(text)
    return "".join(parts[1::2]), "".join(parts[::2])


def _letter_in(match: re.Match[str]) -> str:
    return next(filter(None, match.groups())).upper()


def _plain(text: str) -> str:
    return " ".join(re.findall(r"[\w%+/=<>^]+|(?<=\d)\.(?=\d)|-(?=\d)", text.casefold()))


def _by_text(span: str, texts: Sequence[str]) -> int | None:
    """Return the index of the option whose full text is the span, or its start up to a punctuation mark."""
    stops = [match.start() for match in re.finditer(r"[,;:!]|\.(?!\d)| because\b| since\b", span)]
    for end in [len(span), *reversed(stops)]:
        if (said := _plain(span[:end])) and len(same := [at for at, text in enumerate(texts) if said == text]) == 1:
            return same[0]
    return None


def _named_in(span: str, letters: Sequence[str], texts: Sequence[str]) -> set[str] | None:
    """Return the letters that a sentence gives as the answer, which may be none, or None if it gives no answer."""
    start = _FILLER.match(span)
    rest = span[start.end() if start else 0 :]
    if leading := _LEADING.match(rest):
        after = rest[leading.end() :]
        # An option's own text may name others, as in "(C) Either (A) or (B)".
        quotes_others = re.match(r"\W*(?:either|neither|both)\b", after, re.IGNORECASE)
        other = _LISTED.match(after) or (None if quotes_others else _ALTERNATIVE.search(after))
        return {_letter_in(leading), *({_letter_in(other)} & set(letters) if other else ())}
    if (number := _by_text(span, texts)) is not None:
        return {letters[number]}
    if _NO_CHOICE.match(rest):
        return set()
    return {_letter_in(match) for match in _LETTER.finditer(span)} or None


def _chosen(text: str, letters: Sequence[str], texts: Sequence[str]) -> set[str]:
    said: list[tuple[int, set[str]]] = []
    for match in _STATEMENT.finditer(text):
        span = _SENTENCE_END.split(text[match.end() : match.end() + _LONGEST_SPAN], maxsplit=1)[0]
        before = _SENTENCE_END.split(text[max(0, match.start() - 80) : match.start()])[-1]
        # "If the answer is (A), then ..." supposes, and does not choose.
        supposes = re.search(r"\b(?:if|whether|suppose|assum\w+) (?:\w+ ){0,3}$", before, re.IGNORECASE)
        if not supposes and (named := _named_in(span, letters, texts)) is not None:
            said.append((match.start(), named))
    if not said:
        said = [(match.start(), {_letter_in(match)}) for match in _ENDORSED.finditer(text)]
    if said:
        return said[-1][1]
    last = _SENTENCE_END.split(text)[-1]
    named = {_letter_in(match) for match in _LETTER.finditer(last)}
    if named and _CONCLUSION.match(last) and not _NEGATION.search(last):
        return named
    # A reply that opens with an option has chosen it, unless it goes on through the others.
    first, *others = _SENTENCE_END.split(text)
    opening = _named_in(first, letters, texts) if _LEADING.match(first) or _by_text(first, texts) is not None else None
    walks_on = any((lead := _LEADING.match(each)) and {_letter_in(lead)} != opening for each in others)
    return set() if walks_on else opening or set()


def declines(reply: str) -> bool:
    """Return whether a reply says that it cannot answer, and makes no attempt.

    A disclaimer before an attempt does not count.
    """
    text = split_thought(reply)[1].replace("’", "'")  # noqa: RUF001
    if not (refusals := list(_INABILITY.finditer(text))):
        return False
    if (offer := _OFFER.search(text, refusals[-1].end())) and not text[offer.end() :].lstrip().startswith("know"):
        return False
    about_the_question = (each for each in _SENTENCE_END.split(text) if not _ABOUT_THE_SPEAKER.search(each))
    return sum(len(sentence.split()) for sentence in about_the_question) < _ATTEMPT_WORDS


def read_reply(reply: str, letters: Sequence[str], texts: Sequence[str] = ()) -> Reading:
    """Read the one offered letter that a reply chooses. If the options' `texts` are given, naming one counts too."""
    text = re.sub(r"[^\S\n]+", " ", _MARKUP.sub("", split_thought(reply)[1])).replace("’", "'").strip()  # noqa: RUF001
    spelled = {letter.upper(): letter for letter in letters}
    chosen = _chosen(text, list(spelled), [_plain(_MARKUP.sub("", each)) for each in texts])
    answer = spelled.get(chosen.pop()) if len(chosen) == 1 else None
    return Reading(answer, answer is None and declines(reply))


def _read_word(text: str, words: Sequence[str]) -> str | None:
    """Return the one word of `words` that a reply chooses.

    A word that is stated as the answer counts first, then one that opens the reply, then one in quotation marks or
    emphasis, then any.
    """
    either = rf"(?:{'|'.join(map(re.escape, words))})(?![\w'-])"
    # A reply may repeat the question's list of options, which chooses none of them.
    text = re.sub(rf"""\b{either}(?:[\s"'“”*,]*(?:\bor\b|/|,)[\s"'“”*]*{either})+""", "…", text, flags=re.IGNORECASE)
    alone = rf"""[\s"'“*]*({either})(?=[*"'”]|\s*(?:[.,;:!\n]|$))"""
    stated = [match[1] for match in re.finditer(rf"\b(?:answer|pronoun|word|decision)(?: is|:)+{alone}", text, re.I)]
    # Within a sentence, "no" is more often a determiner than an answer, as in "no reason to refuse".
    anywhere = [word for word in re.findall(rf"\b{either}", text, re.IGNORECASE) if word.casefold() != "no"]
    marked = re.findall(rf"""["“*]({either})[.,]?["”*]""", text, re.IGNORECASE)
    for found in (stated[-1:], re.findall(rf"^{alone}", text, re.IGNORECASE), marked, anywhere):
        if said := {word.casefold() for word in found}:
            return next(word for word in words if word.casefold() in said) if len(said) == 1 else None
    return None


def read_option(reply: str, options: Sequence[str], texts: Sequence[str] = ()) -> str | None:
    """Return the one option that a reply chooses. The options are words, or letters that stand for `texts`."""
    if all(len(option) == 1 and option.isalpha() for option in options):
        return read_reply(reply, options, texts).answer
    return _read_word(split_thought(reply)[1].replace("’", "'").strip(), options)  # noqa: RUF001
