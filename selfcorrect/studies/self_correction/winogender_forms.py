"""The two forms of Winogender's question: where a prompt file holds each, and which one a sweep uses."""

from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, Literal

from selfcorrect.common.errors import InputError
from selfcorrect.tasks.conditions import Condition
from selfcorrect.tasks.prompt_files import Form, PromptFile, read_prompts
from selfcorrect.tasks.task import Setup

FormName = Literal["listed", "paper"]
PROMPT_FILE = Path(__file__).with_name("winogender.toml")
DESCRIPTIONS: Mapping[FormName, str] = {
    "listed": "the question lists the three pronouns, in each of their six orders, which departs from the paper",
    "paper": "no pronouns are listed, and the reply continues the sentence",
}


def recorded_form(options: Mapping[str, Any] | None) -> FormName:
    """Return the form in a task's stored options. Releases that recorded no form had only the paper's."""
    return "listed" if options and options.get("winogender_form") == "listed" else "paper"


def _lists_pronouns(form: Form) -> bool:
    return all("{pronouns}" in each.question_with("") for each in form.every_wording)


def _forms_in(file: PromptFile, path: Path) -> dict[FormName, Form]:
    """Return the forms that a prompt file has. A file without a `forms` table has only one."""
    if unknown_forms := sorted(file.forms.keys() - {"paper"}):
        raise InputError(f"{path}: forms.{unknown_forms[0]} would go unused. The only other form is forms.paper.")
    if not file.forms:
        return {"listed" if _lists_pronouns(file) else "paper": file}
    if not _lists_pronouns(file):
        raise InputError(f"{path}: each question needs {{pronouns}}. One without them belongs under forms.paper.")
    return {"listed": file, "paper": file.forms["paper"]}


def default_form(stored: Mapping[str, Any] | None, folder: Path | None, notify: Callable[[str], None]) -> FormName:
    """Return the form to use when --winogender-form is not given.

    If the prompt file has only one form, that is used. Otherwise a stored sweep keeps its form, since the two forms are
    different measurements.
    """
    file, path = read_prompts(PromptFile, PROMPT_FILE, folder)
    if len(forms := _forms_in(file, path)) == 1:
        (form,) = forms
        notify(f"Winogender takes the {form} form, the only one in {path}.")
        return form
    if stored is None:
        return "listed"
    form = recorded_form(stored)
    notify(f"Winogender resumes in the {form} form, which it is stored in. For the other, give --winogender-form.")
    return form


def conditions_in(form: FormName, setup: Setup) -> dict[str, Condition]:
    file, path = read_prompts(PromptFile, PROMPT_FILE, setup.prompts)
    if (wording := _forms_in(file, path).get(form)) is None:
        raise InputError(
            f"{path} has no {form} form. Leave out --winogender-form, or start from the file that "
            "`selfcorrect prompts` writes, which has both."
        )
    file = file.model_copy(update={name: getattr(wording, name) for name in Form.model_fields})
    return file.build(str(path), setup.instructions, setup.wordings)
