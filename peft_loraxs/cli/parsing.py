"""Flags from the signatures, dataclasses and docstrings of the Python API, so that each option is declared once."""

import argparse
import inspect
import re
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from types import NoneType, UnionType
from typing import Any, Literal, NoReturn, Union, get_args, get_origin, get_type_hints

import yaml

from ..files.directories import redact_passwords

_BOOLEANS = {"true": True, "yes": True, "on": True, "1": True, "false": False, "no": False, "off": False, "0": False}
_ALIASES = {"adapter": "--bank", "api_key": "--api-key"}
_PATH_FLAGS = ("model_name_or_path", "adapter", "output_file", "plot")


class RedactingParser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        super().error(redact_passwords(message))


def format_flags(text: str) -> str:
    """Show the keywords in a message of the Python API, such as `max_length=64`, as flags: --max_length 64."""
    return re.sub(r"`(\w+)=(?:True|'?([^`']*)'?)`", lambda match: f"--{match[1]} {match[2] or ''}".rstrip(), text)


def parse_flags(
    command: str, arguments: list[str], *declarations: Callable, other_arguments: list[str] | None = None
) -> dict[str, Any]:
    """Return the flags that were given, and the keys of a --config file. Each declaration is a function or a dataclass.

    Unknown flags are an error, or are appended to `other_arguments`.
    """
    description = inspect.cleandoc(declarations[0].__doc__ or "").partition("\n")[0]
    usage = "%(prog)s [--config FILE.yaml] [--flag VALUE ...] [--help]"
    parser = RedactingParser(
        f"loraxs {command}", usage, description, argument_default=argparse.SUPPRESS, allow_abbrev=False
    )
    parser.add_argument("--help_all", action="help", help=argparse.SUPPRESS)
    parser.add_argument(
        "--config", action="append", help="A YAML file whose keys are these flags. A flag overrides it."
    )
    parameters = _collect_parameters(declarations)
    for name, (parameter, help_text) in parameters.items():
        members = _get_members(parameter.annotation)
        settings: dict[str, Any] = (
            {"nargs": "?", "const": "true"} if bool in members or name == "resume_from_checkpoint" else {}
        )
        if set(members) <= {list[str], NoneType}:
            settings["nargs"] = "+"
        aliases = [_ALIASES[name]] if name in _ALIASES and "bank" not in parameters else []
        parser.add_argument(f"--{name}", *aliases, help=format_flags(help_text).replace("%", "%%"), **settings)
    namespace, unknown = parser.parse_known_args(arguments)
    if other_arguments is not None:
        other_arguments += unknown
    elif unknown:
        parser.error(f"unrecognized arguments: {' '.join(unknown)}")
    values: dict[str, object] = {}
    for path in vars(namespace).pop("config", ()):
        values |= _read_config(path)
    values |= vars(namespace)
    try:
        options = {name: _convert_value(name, value, parameters) for name, value in values.items()}
    except ValueError as error:
        parser.error(str(error))
    if missing := [name for name, (x, _) in parameters.items() if x.default is x.empty and name not in options]:
        parser.error(f"--{missing[0]} is required")
    return {
        name: value for name, value in options.items() if value is not None or parameters[name][0].default is not None
    }


def _collect_parameters(declarations: Sequence[Callable]) -> dict[str, tuple[inspect.Parameter, str]]:
    """Return each keyword with its help. The first declaration of a name has priority."""
    parameters: dict[str, tuple[inspect.Parameter, str]] = {}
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
        annotations = get_type_hints(declaration)
        for name, parameter in inspect.signature(declaration).parameters.items():
            if parameter.kind is not parameter.VAR_KEYWORD:
                parameters.setdefault(name, (parameter.replace(annotation=annotations[name]), helps.get(name, "")))
    return parameters


def _read_config(path: str) -> dict[str, object]:
    """A scalar stays text, like a flag's value. YAML itself would read `save_strategy: no` as false."""
    text = Path(path).expanduser().read_text(encoding="utf-8-sig")
    values = yaml.safe_load(text) or {}
    if not isinstance(values, dict):
        raise ValueError(f"{path} must map flags to their values.")
    texts = yaml.load(text, yaml.BaseLoader)
    return {key: value if isinstance(value, dict | list | None) else texts[key] for key, value in values.items()}


def _get_members(annotation: Any) -> tuple[Any, ...]:
    return get_args(annotation) if get_origin(annotation) in (Union, UnionType) else (annotation,)


def _convert_value(name: str, value: Any, parameters: Mapping[str, tuple[inspect.Parameter, str]]) -> object:
    if name not in parameters:
        raise ValueError(f"the config has the unknown key {name!r}")
    annotation = parameters[name][0].annotation
    members = _get_members(annotation)
    if NoneType in members and value in (None, "null"):
        return None
    if isinstance(value, list) and str(value[:1]).startswith("['["):  # a list in brackets, split at its spaces
        value = " ".join(value)
    if name in _PATH_FLAGS and str(value).startswith("~"):
        value = str(Path(value).expanduser())
    for member in sorted(members, key=lambda member: member is str):
        with suppress(ValueError, KeyError, yaml.YAMLError):
            return _convert_to_type(member, value)
    raise ValueError(f"--{name} must be of the type {inspect.formatannotation(annotation)}, not {value!r}")


def _convert_to_type(kind: Any, value: object) -> object:
    container = get_origin(kind) or kind
    if container in (list, dict):
        parsed = yaml.safe_load(value) if isinstance(value, str) else value
        if isinstance(parsed, container):
            return list(map(str, parsed)) if kind == list[str] else parsed
    elif container is Literal:
        return {str(choice): choice for choice in get_args(kind)}[str(value)]
    elif kind is bool:
        return _BOOLEANS[str(value).lower()]
    elif kind in (int, float, str) and isinstance(value, str):
        return kind(value)
    raise ValueError(value)
