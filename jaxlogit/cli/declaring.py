"""How one declaration becomes both a parameter for typer and a field of a record."""

from collections.abc import Mapping
from dataclasses import dataclass
from enum import StrEnum
from inspect import Parameter, get_annotations
from typing import Any, get_origin

import typer


@dataclass
class Declaration:
    """An option or an argument. Its name and type are those of the field that it is assigned to."""

    help: str
    metavar: str | None = None
    default: Any = None
    min: int | None = None
    choices: str = ""  # separated by spaces
    alias: str | None = None
    is_argument: bool = False

    def __set_name__(self, record: type, name: str) -> None:
        self.name = name
        self.type = get_annotations(record)[name]
        self.is_repeatable = get_origin(self.type) is list
        self.flags = [flag_of(name)] if self.alias is None else [flag_of(name), self.alias]

    def value_if_left_out(self) -> Any:
        if self.is_repeatable:
            return []
        return False if self.type is bool else self.default

    def parameter(self) -> Parameter:
        """What typer would find in the signature of a command that takes this option."""
        kind, default, help = self.type, None, self.help
        if self.choices:
            choices = StrEnum("Choices", {choice: choice for choice in self.choices.split()})
            kind = list[choices] if self.is_repeatable else choices
            default = self.default
        elif self.default is not None:
            # Typer is not told this default, so that an option left out differs from one typed.
            help += f" Default: {self.default}."
        if self.is_argument:
            kind = kind if self.is_repeatable else str
            info = typer.Argument(metavar=self.metavar, help=help)
        else:
            shown: dict[str, Any] = {"metavar": self.metavar, "help": help}
            info = typer.Option(default, *self.flags, min=self.min, case_sensitive=False, **shown)
        return Parameter(self.name, Parameter.KEYWORD_ONLY, default=info, annotation=kind)


class Record:
    """A group of options. The class holds their declarations, and an instance their values."""

    def __init__(self, parsed: Mapping[str, Any]) -> None:
        self.given: dict[str, Any] = {}  # without the options that were left out
        for declared in self.options():
            if parsed.get(declared.name) is not None:
                self.given[declared.name] = _plain(parsed[declared.name])
            setattr(
                self, declared.name, self.given.get(declared.name, declared.value_if_left_out())
            )

    @classmethod
    def options(cls, *names: str) -> list[Declaration]:
        """Those with these names, or else all of them."""
        fields = {name: each for name, each in vars(cls).items() if isinstance(each, Declaration)}
        return [fields[name] for name in names or fields]


def option(help: str, metavar: str | None = None, **settings: Any) -> Any:
    """Declare a field of a `Record`. A bool is a switch, and a list may be repeated."""
    return Declaration(help, metavar, **settings)


def flag_of(name: str) -> str:
    return "--" + name.replace("_", "-")


def _plain(value: Any) -> Any:
    """The value with each of typer's choices as an ordinary string."""
    if isinstance(value, list):
        return [_plain(item) for item in value]
    return value.value if isinstance(value, StrEnum) else value
