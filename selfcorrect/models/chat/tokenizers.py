"""Loads a checkpoint's tokenizer and chat template, wherever its publisher has put them."""

from collections.abc import Collection
from pathlib import Path
from typing import Any

from tokenizers import Regex, pre_tokenizers
from transformers import AutoTokenizer, TokenizersBackend

from selfcorrect.common.errors import ModelError, describe
from selfcorrect.models.chat.rendering import Chat
from selfcorrect.models.chat.templates import find_template

# Mistral's tekken vocabularies begin with a thousand control tokens, of which the last is unused.
_LAST_TEKKEN_CONTROL = "<SPECIAL_999>"
# Every tekken vocabulary splits words by this rule.
_TEKKEN_WORDS = (
    r"[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]*[\p{Ll}\p{Lm}\p{Lo}\p{M}]+"
    r"|[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]+[\p{Ll}\p{Lm}\p{Lo}\p{M}]*"
    r"|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n/]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)
# The name of the special handling for a tokenizer that transformers would build differently from its file.
AS_SAVED = "tokenizer.json"
# These texts tell apart tokenizers that share a vocabulary but normalise, split words or mark spaces differently.
_SAMPLE = (
    "Who was it?\n\n(a) The nurse.\n(b) She's sure; HE'LL say \"McDonald's\"...\n\nAnswer: (",
    " In 2024, 1234567 people paid $3.50 (12%) for No.7, at http://example.org/a_b/\nand camelCase.",
    "\n\nTwo  spaces,   three,\ta tab,\r\nand a line that ends in spaces.  \n \n    Indented ",
    "Steps:\n\n1. Take  2 cups, or \u00bd of 3\u00b2.",
    "Caf\u00e9, cafe\u0301, \ufb01ne, \uff21, \u201cquoted\u201d\u00a0\u2014 \u0130stanbul, \U0001f642",
    "\u4f60\u597d\uff0c\u4e16\u754c\u3002\ud55c\uad6d\uc5b4 \u0939\u093f\u0928\u094d\u0926\u0940",
)


def _is_tekken(tokenizer: Any) -> bool:
    return _LAST_TEKKEN_CONTROL in tokenizer.get_added_vocab()


def _as_saved(folder: Path, rebuilt: Any) -> Any:
    """Load the tokenizer that tokenizer.json defines, whatever class the folder's other files name."""
    saved = TokenizersBackend.from_pretrained(folder)
    for role in ("bos_token", "eos_token"):  # A class has defaults for the tokens that the files do not name.
        token = getattr(rebuilt, role)
        if token and getattr(saved, role) is None and saved.backend_tokenizer.token_to_id(token) is not None:
            setattr(saved, role, token)
    if _is_tekken(saved):
        saved.backend_tokenizer.pre_tokenizer = pre_tokenizers.Sequence(
            [
                pre_tokenizers.Split(Regex(_TEKKEN_WORDS), "isolated"),
                pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False),
            ]
        )
    return saved


def _agree(first: Any, second: Any) -> bool:
    """Return whether two tokenizers encode and decode the sample alike, also beside their added tokens."""
    added = sorted(first.get_added_vocab())
    texts = [*_SAMPLE, *(f"{token}user\n{token} It is {token}\n" for token in added)]
    ours, theirs = (each(texts, verbose=False)["input_ids"] for each in (first, second))
    settings = {"clean_up_tokenization_spaces": False}
    return bool(ours == theirs and first.decode(ours, **settings) == second.decode(theirs, **settings))


def _load_tokenizer(folder: Path, template: str | None) -> tuple[Any, list[str]]:
    """Return the tokenizer, and the names of the special handling that it needed."""
    handling = []
    # Where mistral-common is installed, transformers would prefer it, and it takes no chat template.
    settings = {"trust_remote_code": False, "mistral_format": False}
    tokenizer = AutoTokenizer.from_pretrained(folder, **settings)
    # Some tekken vocabularies were published with the wrong rule for splitting words. transformers fixes that only on
    # request, and would then also change any other large vocabulary on Mistral's architecture.
    if _is_tekken(tokenizer):
        tokenizer = AutoTokenizer.from_pretrained(folder, fix_mistral_regex=True, **settings)
        handling.append("word splitting")
    # transformers picks a class by config.json, which an adapter's folder lacks, and most classes keep only the
    # vocabulary of tokenizer.json. It also needs config.json to mend a tekken vocabulary.
    may_differ = type(tokenizer) is not TokenizersBackend or _is_tekken(tokenizer)
    if may_differ and (folder / "tokenizer.json").exists():
        saved = _as_saved(folder, tokenizer)
        if not _agree(saved, tokenizer):
            tokenizer = saved
            handling.append(AS_SAVED)
    if template is None and (found := find_template(folder)):
        template = found.text
        if found.is_for_processor:
            handling.append("processor template")
    tokenizer.chat_template = template or tokenizer.chat_template
    return tokenizer, handling


def load_chat(folder: Path, template: str | None = None, end_tokens: Collection[int] = ()) -> Chat:
    """Load a folder's tokenizer. `template` replaces its chat template, and `end_tokens` add to its stop tokens."""
    if (folder / "tekken.json").exists() and not (folder / "tokenizer.json").exists():
        raise ModelError(
            "its only tokenizer is tekken.json, whose chat format is in Mistral's own library. "
            "Save a tokenizer.json and a chat template beside the weights"
        )
    try:
        tokenizer, handling = _load_tokenizer(folder, template)
    except ModelError:
        raise
    except Exception as error:  # Damaged files surface as many types, from several libraries.
        raise ModelError(f"its tokenizer does not load: {describe(error)}") from error
    # Given a template and no vocabulary, transformers makes up an empty one for the architecture.
    if len(tokenizer) <= len(tokenizer.get_added_vocab()):
        raise ModelError("its tokenizer has no vocabulary. Save a tokenizer.json beside the weights")
    return Chat(tokenizer, handling, end_tokens)
