"""Finds the chat templates in a folder, wherever transformers or a trainer has put them."""

import json
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from selfcorrect.common.errors import ModelError, describe

NAMED_TEMPLATES = "additional_chat_templates"
_DEFAULT = "default"
PROCESSOR_FILES = ("chat_template.json", "processor_config.json", "preprocessor_config.json")


@dataclass(frozen=True)
class Template:
    file: str
    name: str
    text: str

    @property
    def is_for_processor(self) -> bool:
        return self.file in PROCESSOR_FILES

    @property
    def is_default(self) -> bool:
        return self.name == _DEFAULT


def _in_file(path: Path) -> dict[str, str]:
    if path.suffix == ".jinja":
        return {path.stem if path.parent.name == NAMED_TEMPLATES else _DEFAULT: path.read_text("utf-8")}
    settings = json.loads(path.read_bytes())
    found = settings["chat_template"] if path.name == PROCESSOR_FILES[0] else settings.get("chat_template")
    if isinstance(found, list):
        return {each["name"]: each["template"] for each in found}
    return found if isinstance(found, dict) else {_DEFAULT: found}


def templates_in(folder: Path) -> Iterator[Template]:
    """Yield a folder's chat templates, in the order in which a tokenizer, and then a processor, prefers them."""
    others = ("chat_template.jinja", "tokenizer_config.json", *PROCESSOR_FILES)
    for path in [*sorted(folder.glob(f"{NAMED_TEMPLATES}/*.jinja")), *map(folder.joinpath, others)]:
        file = path.relative_to(folder).as_posix()
        try:
            found = _in_file(path) if path.exists() else {}
        except (OSError, ValueError, KeyError, TypeError, AttributeError) as error:
            raise ModelError(f"its {file} does not load ({describe(error)}). Copy or save it again") from error
        yield from (Template(file, name, text) for name, text in found.items() if text)


def find_template(folder: Path) -> Template | None:
    named = []
    for template in templates_in(folder):
        if template.is_default:
            return template
        named.append(template)
    if len(named) > 1:
        raise ModelError(
            f"it has the chat templates {', '.join(each.name for each in named)}, and none is the default. "
            "Save the one to use as chat_template.jinja"
        )
    return named[0] if named else None
