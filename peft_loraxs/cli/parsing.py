"""Flags from the signatures, dataclasses and docstrings of the Python API, so that each option is declared once."""

import argparse
import inspect
import re
from collections.abc import Callable, Iterator, Mapping
from dataclasses import MISSING
from pathlib import Path
from types import NoneType
from typing import Any, Literal, NamedTuple, NoReturn, get_args, get_origin

from ..passwords import redact_passwords

Declaration = Callable[..., object]  # a function or a dataclass
_BOOLEANS = {"true": True, "yes": True, "on": True, "1": True, "false": False, "no": False, "off": False, "0": False}


class RedactingParser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        super().error(redact_passwords(message))


class Flag(NamedTuple):
    name: str
    annotation: Any
    default: object  # MISSING if it is required
    help: str


def iter_flags(*declarations: Declaration) -> Iterator[Flag]:
    seen = set[str]()
    for declaration in declarations:
        docstrings = "\n".join(
            inspect.cleandoc(x.__doc__ or "") for x in getattr(declaration, "__mro__", [declaration])
        )
        helps = dict(reversed(re.findall(r"(?m)^    (\w+): (.*(?:\n        .*)*)", docstrings)))
        helps |= {
            x.name: x.metadata["help"]
            for x in getattr(declaration, "__dataclass_fields__", {}).values()
            if "help" in x.metadata
        }
        for name, parameter in inspect.signature(declaration).parameters.items():
            if parameter.kind is not parameter.VAR_KEYWORD and name not in seen:
                seen.add(name)
                default = MISSING if parameter.default is parameter.empty else parameter.default
                if field := getattr(declaration, "__dataclass_fields__", {}).get(name):
                    default = field.default if field.default_factory is MISSING else field.default_factory()
                yield Flag(
                    name, _restrict_to_text(parameter.annotation), default, " ".join(helps.get(name, "").split())
                )


def parse_flags(
    command: str, arguments: list[str], *declarations: Declaration, defaults: Mapping[str, object] | None = None
) -> dict[str, Any]:
    """Return the flags, and the keys of a --config file, whose values differ from their defaults."""
    import jsonargparse

    class Parser(jsonargparse.ArgumentParser):
        def error(self, message: str, *_: object) -> Any:
            return super().error(redact_passwords(message))

    parser = Parser(prog=f"loraxs {command}", usage="%(prog)s [--config FILE.yaml] [--flag VALUE ...] [--help]")
    parser.description = inspect.cleandoc(declarations[0].__doc__ or "").partition("\n")[0]
    parser.add_argument(
        "--config", action="config", help="A YAML file whose keys are these flags. A flag overrides it."
    )
    flags = [flag._replace(default=(defaults or {}).get(flag.name, flag.default)) for flag in iter_flags(*declarations)]
    for flag in flags:
        is_switch = bool in (flag.annotation, *get_args(flag.annotation)) or flag.name == "resume_from_checkpoint"
        settings: dict[str, Any] = {"required": True} if flag.default is MISSING else {"default": flag.default}
        settings |= (
            {"nargs": "?", "const": True if flag.name != "resume_from_checkpoint" else "true"} if is_switch else {}
        )
        parser.add_argument(f"--{flag.name}", type=flag.annotation, help=flag.help.replace("%", "%%"), **settings)
    aliases = {"--help_all": "--help"} | ({} if command == "train" else {"--bank": "--adapter"})
    values = parser.parse_args(_move_config_first([aliases.get(argument, argument) for argument in arguments]))
    return {
        flag.name: _expand_home(flag.name, values[flag.name]) for flag in flags if values[flag.name] != flag.default
    }


def add_plain_flags(parser: argparse.ArgumentParser, *declarations: Declaration) -> None:
    """For `serve`, which must work without jsonargparse."""
    for flag in iter_flags(*declarations):
        kind = get_args(flag.annotation)[0] if NoneType in get_args(flag.annotation) else flag.annotation
        settings: dict[str, Any] = {"required": True} if flag.default is MISSING else {"default": flag.default}
        if kind is bool:
            settings |= {"nargs": "?", "const": True, "type": parse_boolean}
        else:
            by_origin: dict[object, dict] = {Literal: {"choices": get_args(kind)}, list: {"nargs": "+"}}
            settings |= by_origin.get(get_origin(kind), {"type": kind})
        aliases = {"adapter": ["--bank"], "api_key": ["--api-key"]}.get(flag.name, [])
        parser.add_argument(f"--{flag.name}", *aliases, help=flag.help, **settings)


def parse_boolean(text: str) -> bool:
    if text.lower() not in _BOOLEANS:
        raise argparse.ArgumentTypeError(f"expected true or false, not {text!r}")
    return _BOOLEANS[text.lower()]


def _restrict_to_text(annotation: Any) -> Any:
    """An option that may also be a Python object, such as a dataset or a model, is a path or an id here."""
    members = get_args(annotation) or [annotation]
    is_object = any(re.search("PathLike|PreTrained", str(x)) for x in members)
    return (str | None if NoneType in members else str) if is_object else annotation


def _expand_home(name: str, value: object) -> object:
    is_path = name in ("model_name_or_path", "adapter", "output_file", "plot")
    return str(Path(value).expanduser()) if is_path and isinstance(value, str) and value.startswith("~") else value


def _move_config_first(arguments: list[str]) -> list[str]:
    """jsonargparse lets the later of a flag and a config file win."""
    pairs = zip(["", *arguments], arguments, strict=False)
    ranked = [
        (previous != "--config" and argument.partition("=")[0] != "--config", argument) for previous, argument in pairs
    ]
    return [argument for _, argument in sorted(ranked, key=lambda pair: pair[0])]
