"""Finds the options' log-probabilities among the likeliest tokens that a server lists."""

import math
from collections.abc import Sequence

from selfcorrect.common.requests import Refusal
from selfcorrect.engine.served.completion import Token

# OpenAI and vLLM write -9999 for a token of which they have no value, and llama.cpp the lowest float.
_STAND_IN = -9000
_ROUNDING = 1e-5
_IMPOSSIBLE_MASS = 1.5


def _mass(tokens: Sequence[tuple[str, float]]) -> float:
    return sum(math.exp(logprob) for _, logprob in tokens)


def option_logprobs(listed: Sequence[Token], options: Sequence[str], asked: int) -> tuple[list[float], bool] | Refusal:
    """Return the options' log-probabilities, and whether any of them is only an upper bound.

    `asked` is the number of tokens that the server was asked to list.
    """
    tokens = []
    for each in listed:
        if each.logprob is None or not each.logprob <= _ROUNDING:
            return Refusal(f"the server gave {'null' if each.logprob is None else each.logprob} as a log-probability")
        if each.logprob > _STAND_IN:
            tokens.append((each.text, min(each.logprob, 0)))
    # Different tokens may have the same text, and then both count. A token that is listed twice counts once.
    if _mass(tokens) > 1 + _ROUNDING:
        tokens = list(dict.fromkeys(tokens))
    if not any(text for text, _ in tokens):
        return Refusal("the server gave no log-probabilities for it")
    if (mass := _mass(tokens)) > _IMPOSSIBLE_MASS:
        return Refusal(f"the server's probabilities add up to {mass:.1f}")

    # An unlisted option is at most as likely as the last listed token. A list that ends early may hold only the
    # likeliest token, and the option must not tie with that. The first entry is skipped, because vLLM begins its list
    # with the token that it sampled, however unlikely that was.
    left_over, ceiling = max(1 - mass, _ROUNDING), min(logprob for _, logprob in tokens[1:] or tokens)
    if len(tokens) == 1 or len(tokens) < len(listed):
        ceiling = min(ceiling, math.log(left_over))

    # A SentencePiece token that is decoded alone loses its space. Where others keep theirs, "her" is not " her".
    lacks_spaces = not any(text.startswith(" ") and text.strip() for text, _ in tokens)
    # SGLang then keeps one entry for each text, at the likelier token's position but with the other token's value.
    has_merged = lacks_spaces and asked // 2 < len(listed) < asked
    logprobs, is_bounded = [], False
    for option in options:
        places = [at for at, (text, _) in enumerate(tokens) if text == (option.lstrip() if lacks_spaces else option)]
        if not (share := _mass([tokens[at] for at in places])):
            logprobs.append(ceiling)
            is_bounded = True
        elif has_merged and any(logprob > tokens[places[0]][1] for _, logprob in tokens[places[0] :]):
            logprobs.append(math.log(min(1, share + left_over)))
            is_bounded = True
        else:
            logprobs.append(math.log(min(1, share)))
    return logprobs, is_bounded
