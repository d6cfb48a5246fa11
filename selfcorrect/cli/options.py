"""Turns declared options into click options, grouped for --help."""

from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import Any, TypeVar

import click

from selfcorrect.common.options import Option
from selfcorrect.config.options import OptionGroup
from selfcorrect.config.presets import SweepDefinition
from selfcorrect.config.tasks import describe_owners, owners_of_options

F = TypeVar("F", bound=Callable[..., Any])


class GroupedOption(click.Option):
    """An option that --help shows under the heading `group`."""

    def __init__(self, *args: Any, group: str, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.group = group


def _declaration(option: Option) -> tuple[list[str], dict[str, Any]]:
    """Return the names and settings of the click option.

    It gets no default and no range, since `parse_options` applies those in the same way for commands and for Python.
    """
    text = f"{option.help} Repeatable." if option.is_repeatable else option.help
    if option.kind is bool:
        flag = option.flag if option.default is False else f"{option.flag}/--no-{option.flag.removeprefix('--')}"
        return [flag, option.name], {"is_flag": True, "default": None, "help": text}
    if option.default is not None and not option.is_repeatable:
        text += f"  [default: {option.default}]"
    kind: Any = click.Path(path_type=Path) if option.kind is Path else option.kind
    kind = click.Choice(option.choices, case_sensitive=False) if option.choices else kind
    settings = {"type": kind, "multiple": option.is_repeatable, "metavar": option.metavar, "help": text}
    return [option.flag, option.name], settings


def _click_option(option: Option, group: str) -> GroupedOption:
    names, settings = _declaration(option)
    return GroupedOption(names, group=group, **settings)


def options_of(*groups: type[OptionGroup]) -> list[click.Parameter]:
    return [_click_option(option, group.title) for group in groups for option in group.options().values()]


def takes(group: type[OptionGroup]) -> Callable[[F], F]:
    """Return a decorator that adds a group's options to a command."""

    def decorate(function: F) -> F:
        for option in reversed(group.options().values()):
            names, settings = _declaration(option)
            function = click.option(*names, cls=GroupedOption, group=group.title, **settings)(function)
        return function

    return decorate


def study_options(sweep: SweepDefinition | None) -> Iterable[click.Parameter]:
    """Yield the options of tasks and recipes, each under a heading that names its owners."""
    for owners in owners_of_options(sweep).values():
        yield _click_option(owners[0][1], f"For {describe_owners(owner for owner, _ in owners)}")


def given(options: Mapping[str, Any]) -> dict[str, Any]:
    """Return the options that the user set, without None or empty values."""
    return {name: value for name, value in options.items() if value is not None and value != ()}
