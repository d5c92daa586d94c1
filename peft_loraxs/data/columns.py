"""The task that a dataset's columns describe, and its rows under standard names."""

import logging
import os
import random
import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from itertools import islice
from typing import Any, Literal

from ..files.directories import reject_password
from . import conversations
from .conversations import Message, add_system_message, to_messages
from .delimited import Layout
from .rows import DatasetSource, MemoryFile, Row, UserRows, is_blank, normalize_column_name
from .tables import read_rows

logger = logging.getLogger(__name__)

_TEXT_COLUMNS = (
    *(("sentence1", "sentence2"), ("sentence_1", "sentence_2"), ("text1", "text2"), ("text_1", "text_2")),
    *(("text_a", "text_b"), ("text", "text_pair"), ("premise", "hypothesis"), ("question1", "question2")),
    *(("question", "sentence"), ("question", "passage"), ("query", "document"), ("text",), ("sentence",)),
)
_NO_INPUT = re.compile(r"|(.*_)?(id|idx|index|uid|uuid|guid)|unnamed.*|__.*|#|no\.?|row|.*label.*|.*[12]|split")
_NAMES_OF_ROLE = {
    "messages": ("messages", "conversations", "conversation"),
    "instruction": ("instruction",),
    "prompt": ("prompt",),
    "completion": ("completion", "output", "response"),
    "label": ("label", "labels"),
    "rating": ("kto_tag",),
    "chosen": ("chosen", "preferred_output"),
    "rejected": ("rejected", "non_preferred_output"),
    "query": ("anchor", "query"),
    "document": ("positive", "document"),
    "negative": ("negative",),
}
KNOWN_NAMES = {name for group in (*_TEXT_COLUMNS, *_NAMES_OF_ROLE.values()) for name in group}
_FEEDBACK_VALUES = {
    **dict.fromkeys(("true", "1", "1.0", "+1", "up", "thumbs_up", "yes", "good", "like", "positive", "👍"), True),
    **dict.fromkeys(
        ("false", "0", "0.0", "_1", "down", "thumbs_down", "no", "bad", "dislike", "negative", "👎"), False
    ),
}
# Columns that have no role, but may mark a row as a bad example.
_RATING_COLUMNS = {
    "rating",
    "feedback",
    "thumbs",
    "thumbs_up",
    "vote",
    "liked",
    "desirable",
    "is_good",
    "reward",
    "score",
}
_SCORE_COLUMNS = {"score", "relevance", "relevant", "is_relevant", "rel", "similarity"}
_MIN_POSITIVE_SCORE = 0.5
RESPONSE_ROLES = ("completion", "chosen", "rejected")
FEEDBACK_COLUMNS = [
    {"prompt", "completion", "rating"},
    {"messages", "completion", "rating"},
    {"messages", "rating"},
    {"prompt", "chosen", "rejected"},
    {"messages", "chosen", "rejected"},
    {"chosen", "rejected"},
]
# Columns that belong to a conversation wherever a row has them.
_EXTRAS = {
    "messages": ("system", "tools", "functions"),
    "instruction": ("input", "context", "history", "system", "tools"),
    "chosen": ("history", "system", "tools", "functions"),
    "rating": ("history", "system", "tools", "functions"),
}
_EXPECTED = (
    "It needs `messages`; `instruction` and `output`; `prompt` and `completion`; a text and a `label`; `text`; "
    "`prompt`, `chosen` and `rejected`; or `query` and `document`, with or without a `label`. "
    "Flags such as `text_column=`, `text_pair_column=` and `label_column=` can name other columns."
)


@dataclass(kw_only=True)
class DataOptions:
    """How to read a dataset.

    Args:
        dataset_config: The subset of a Hub dataset, or the sheet of a workbook.
        text_column: The column to use as `text`.
        text_pair_column: The second text of a pair to classify.
        label_column: The column to use as `label`.
        prompt_column: The column to use as `prompt`.
        completion_column: The column to use as `completion`.
        messages_column: The column to use as `messages`.
        header_row: The row of a table that names its columns, counted from 1. By default it is searched for.
        quoting: Whether quotation marks in a table enclose cells (standard) or are plain text (none).
    """

    dataset_config: str | None = None
    text_column: str | None = None
    text_pair_column: str | None = None
    label_column: str | None = None
    prompt_column: str | None = None
    completion_column: str | None = None
    messages_column: str | None = None
    header_row: int | None = None
    quoting: Literal["standard", "none"] | None = None


class Table:
    """A dataset that can be read any number of times.

    Its rows have `messages` and `tools`; `prompt` and `completion`; `text`, `text_pair` and `label`; or `text`.

    Args:
        limit: Keep a fixed random sample of this size, since files are often sorted.
        inputs_for: "generation" or "classification" to read only what the model is given, and no target.
        adapter_column: The column whose value goes into `adapter`.
        ignored_column: A column that has no role, and may be absent.
    """

    def __init__(
        self,
        options: DataOptions,
        dataset: DatasetSource,
        split: str = "train",
        limit: int | None = None,
        inputs_for: Literal["generation", "classification"] | None = None,
        adapter_column: str | None = None,
        ignored_column: str | None = None,
    ) -> None:
        if any(value is not None and value < 1 for value in (limit, options.header_row)):
            raise ValueError("`header_row=` and the numbers of samples must be at least 1.")
        reject_password(dataset)
        self.options = options
        self.dataset = dataset
        self.split = split
        self.limit = limit
        self.inputs_for = inputs_for
        self.source = source = os.fspath(dataset) if isinstance(dataset, str | os.PathLike) else f"The {split} dataset"
        if isinstance(dataset, MemoryFile):
            self.source = source = dataset.name
        roles = ("text", "text_pair", "label", "prompt", "completion", "messages")
        self.named = {
            role: normalize_column_name(name) for role in roles if (name := getattr(options, f"{role}_column"))
        }
        self.adapter_role = {"adapter": normalize_column_name(adapter_column)} if adapter_column else {}
        self._has_ratings = True  # until the first rows are read
        self._ignored_column = ignored_column and normalize_column_name(ignored_column)
        self.layout = Layout(self._is_header, options.header_row, options.quoting)
        first_rows = [row.values for row in islice(self._read_raw_rows(), 1000)]
        names = list(dict.fromkeys(name for row in first_rows for name in row))
        label = self._find_column("label", names)
        self._has_ratings = any(_parse_rating(row.get(label or "")) is not None for row in first_rows)
        if (columns := self._assign_roles(names)) is None:
            raise ValueError(f"{source} has the columns {str(names)[:300]}. {self._describe_problem(names)}")
        self.columns = columns
        extras = list(dict.fromkeys(name for role in columns for name in _EXTRAS.get(role, ()) if name in names))
        if columns.get("prompt") == "instruction":
            extras += [name for name in ("input", "context") if name in names]
        using = [role if role == name else f"{name} as {role}" for role, name in columns.items()] + extras
        unused = [name for name in names if name not in (*columns.values(), *extras)]
        if not isinstance(dataset, MemoryFile):  # a worker's log holds no user's text
            logger.info(f"{source}: using {', '.join(using)}" + f"; not {', '.join(unused)}" * bool(unused))

    @property
    def roles(self) -> set[str]:
        return self.columns.keys() - {"adapter"}

    @property
    def is_feedback(self) -> bool:
        return self.roles in FEEDBACK_COLUMNS

    def __iter__(self) -> Iterator[Row]:
        for row in self._read_raw_rows() if self.limit is None else sample_rows(self._read_raw_rows(), self.limit):
            try:
                yield row._replace(values=self._map_to_roles(row.values))
            except ValueError as error:
                name = row.values.get(self.adapter_role.get("adapter", ""))
                if not isinstance(name, str | int) or is_blank(name):
                    raise ValueError(f"{row.location} {error}") from None
                yield Row(row.location, {"adapter": str(name)}, error=f"{row.location} {error}")

    def _read_raw_rows(self) -> Iterator[Row]:
        rows = read_rows(self.dataset, self.source, self.split, self.options.dataset_config, self.layout)
        return map(_flatten_openai_input, rows)

    def _is_header(self, names: list[str]) -> bool:
        """Only a known name makes a header, since any row at all has one cell that could be a text's column."""
        standard = {*self.named.values(), *KNOWN_NAMES}
        has_label = len(names) > 1 and self._find_column("label", names) is not None
        return not standard.isdisjoint(names) and (has_label or self._assign_roles(names) is not None)

    def _find_column(self, role: str, names: list[str]) -> str | None:
        return self.named.get(role) or next((name for name in _NAMES_OF_ROLE[role] if name in names), None)

    def _assign_roles(self, names: list[str]) -> dict[str, str] | None:
        """The column for each role. Flags decide the task where the file would allow several."""
        if not {*self.named.values(), *self.adapter_role.values()} <= set(names):
            return None
        names = [name for name in names if name not in (*self.adapter_role.values(), self._ignored_column)]
        if task := self._find_paired_task(names):
            return task | self.adapter_role
        label = self._find_column("label", names)
        completion = () if self.inputs_for else ("completion",)
        generative = (("messages",), ("prompt", *completion), ("instruction", *completion))
        tasks: list[dict[str, Any]] = [{role: self._find_column(role, names) for role in roles} for roles in generative]
        if self.inputs_for == "classification" or (label is not None and not self.inputs_for):
            texts = dict(
                zip(
                    ("text", "text_pair"),
                    self._find_text_columns([name for name in names if name != label]),
                    strict=False,
                )
            )
            classifying = [texts | ({} if self.inputs_for else {"label": label})] if texts else []
            # Beside a label, a conversation may be a bad example as well as a good one. So it takes a flag.
            tasks = classifying + ([] if self.inputs_for or not self.named.keys() - {"label"} else tasks)
        if label is None or self.inputs_for == "generation":
            tasks.append({"text": self.named.get("text", "text")})
        requested_roles = self.named.keys() - ({"label", "completion"} if self.inputs_for else set())
        task = next(
            (task for task in tasks if set(task.values()) <= set(names) and requested_roles <= task.keys()), None
        )
        return task and task | self.adapter_role

    def _find_paired_task(self, names: list[str]) -> dict[str, str] | None:
        """Preferences, ratings or retrieval pairs. A response with a rating may be a bad example."""
        if self.inputs_for or self.named.keys() & {"text", "text_pair"}:
            return None
        columns = {role: name for role in _NAMES_OF_ROLE if (name := self._find_column(role, names))}
        if "instruction" in columns:
            columns.setdefault("prompt", columns["instruction"])
        if "label" in columns and self._has_ratings and ("label" in self.named or "rating" not in columns):
            columns["rating"] = columns["label"]
        pairs = [{"query", "document", "negative"}, {"query", "document"}]
        if "label" in columns:
            pairs = [{"query", "document", "label"}]
        for roles in FEEDBACK_COLUMNS + pairs:
            if columns.keys() >= roles >= self.named.keys() - {"label"}:
                return {role: name for role, name in columns.items() if role in roles}
        return None

    def _find_text_columns(self, names: list[str]) -> list[str]:
        """A second text must have a known name or a flag: it could as well be a note, or the label in words."""
        if given := [self.named[role] for role in ("text", "text_pair") if role in self.named]:
            return given if "text" in self.named else ["text", *given]
        standard = next((list(texts) for texts in _TEXT_COLUMNS if set(texts) <= set(names)), None)
        others = [name for name in names if not _NO_INPUT.fullmatch(name)]
        has_half_a_pair = any(name.endswith(("1", "2")) for name in names)
        return standard or (others if len(others) == 1 and not has_half_a_pair else [])

    def _describe_problem(self, names: list[str]) -> str:
        if missing := [name for name in (*self.named.values(), *self.adapter_role.values()) if name not in names]:
            return f"It has no column {missing[0]!r}."
        if self.inputs_for == "classification" or (self._find_column("label", names) and not self.inputs_for):
            return (
                "It is not clear which of them the model should read. Name the text with `text_column=`, and any "
                "second one with `text_pair_column=`. To ignore the label, pass `messages_column=` or `prompt_column=`."
            )
        return _EXPECTED

    def _map_to_roles(self, values: dict[str, Any]) -> dict[str, Any]:
        fields = {role: self._parse_value(role, name, values.get(name)) for role, name in self.columns.items()}
        context = "\n\n".join(str(values[key]) for key in ("input", "context") if not is_blank(values.get(key)))
        if context and self.columns.get("prompt") == "instruction" and isinstance(fields["prompt"], str):
            fields["prompt"] += f"\n\n{context}"
        if "chosen" in fields or "rating" in fields:
            if not is_blank(values.get("history")) and isinstance(fields.get("prompt"), str):
                turns = conversations.build_alpaca_messages(fields["prompt"], None, values["history"])
                fields["prompt"] = turns if len(turns) > 1 else fields["prompt"]
            tools = conversations.parse_tools(values.get("tools", values.get("functions")))
            return _split_responses(fields) | {"system": values.get("system"), "tools": tools}
        self._reject_bad_example(values)
        if "instruction" in fields:
            fields["messages"] = conversations.build_alpaca_messages(
                fields.pop("instruction"), context, values.get("history")
            )
        elif isinstance(fields.get("prompt"), list) or isinstance(fields.get("completion"), list):
            turns = to_messages(fields.pop("prompt"), "user")
            fields["messages"] = [turn | {"weight": 0} for turn in turns]  # only the completion is scored
        if "messages" not in fields:
            return fields
        messages = fields["messages"] + to_messages(fields.pop("completion", []), "assistant")
        fields["messages"] = add_system_message(messages, values.get("system"))
        return fields | {"tools": conversations.parse_tools(values.get("tools", values.get("functions")))}

    def _reject_bad_example(self, values: dict[str, Any]) -> None:
        """A flag that names the target's column says that the other columns are to be ignored."""
        if "query" in self.columns and "label" not in self.columns:
            for name in values.keys() & _SCORE_COLUMNS - set(self.columns.values()):
                text = str(values[name]).strip().replace(",", ".")
                is_low = re.fullmatch(r"-?\d*\.?\d+(e-?\d+)?", text) and float(text) < _MIN_POSITIVE_SCORE
                if is_low or _parse_rating(text) is False:
                    raise ValueError(
                        f"has the {name} {values[name]!r:.40}, but every pair is trained as a match. Remove the rows "
                        f"whose {name} is below {_MIN_POSITIVE_SCORE}, or give their documents in a `negative` column."
                    )
        elif self.columns.keys() & {"completion", "messages"} and not (
            self.inputs_for or self.named.keys() - {"prompt"}
        ):
            for name in values.keys() & _RATING_COLUMNS - set(self.columns.values()):
                if _parse_rating(values[name]) is False:
                    raise ValueError(
                        f"has the {name} {values[name]!r:.40}, so it may be a bad example. To train on it as feedback, "
                        f"pass `label_column='{name}'`. To ignore it, pass `completion_column=` or `messages_column=`."
                    )

    def _parse_value(self, role: str, name: str, value: object) -> Any:
        if role == "label":
            return value  # `Labels` knows when an empty one is right
        if role == "rating":
            if (rating := _parse_rating(value)) is None:
                raise ValueError(
                    f"has {value!r:.40} for {name!r}, which is not a rating such as true, false, 1, 0, up or down."
                )
            return rating
        if is_blank(value) or value != value:  # NaN, as pandas writes a missing value
            raise ValueError(f"has no value for {name!r}.")
        if role == "messages" or (role in ("prompt", *RESPONSE_ROLES) and conversations.is_conversation(value)):
            return conversations.parse_messages(value)
        if isinstance(value, list | dict | bytes):
            raise ValueError(f"has a {type(value).__name__} for {name!r}, where one plain value belongs.")
        is_classified = "label" in self.columns or self.inputs_for == "classification"
        return str(value).strip() if is_classified and role != "adapter" else str(value)  # spaces matter to a generator


def sample_rows(rows: Iterable[Row], size: int) -> list[Row]:
    """Return a fixed random sample, from one pass."""
    generator = random.Random(0)
    remaining = iter(rows)
    sample = list(islice(remaining, size))
    for count, row in enumerate(remaining, size + 1):
        if (index := generator.randrange(count)) < size:
            sample[index] = row
    return sample


def read_user_rows(store: UserRows, name: str, limit: int | None) -> list[Row]:
    rows = list(store.iter_rows(name)) if limit is None else sample_rows(store.iter_rows(name), limit)
    if errors := [row.error for row in rows if row.error]:
        raise ValueError(errors[0])
    return rows


def _flatten_openai_input(row: Row) -> Row:
    """OpenAI's preference format has `messages` and `tools` inside `input`."""
    if "preferred_output" not in row.values or not isinstance(row.values.get("input"), dict):
        return row
    return row._replace(values=row.values["input"] | {key: x for key, x in row.values.items() if key != "input"})


def _parse_rating(value: object) -> bool | None:
    return _FEEDBACK_VALUES.get(normalize_column_name(str(value).strip().replace("-1", "_1")))


def _split_responses(fields: dict[str, Any]) -> dict[str, Any]:
    """Give the row one `prompt` for all its responses, which do not repeat it."""
    if "messages" in fields:
        has_response = not fields.keys().isdisjoint(RESPONSE_ROLES)
        fields["prompt" if has_response else "completion"] = fields.pop("messages")
    prompts = []
    for role in [role for role in RESPONSE_ROLES if role in fields]:
        history = []
        if isinstance(fields[role], list):
            *history, response = fields[role]
            if response["role"] != "assistant":
                raise ValueError(f"needs `{role}` to end with one assistant message.")
            fields[role] = [response]
        prompts.append(_join_prompt(fields.get("prompt"), history, role))
    if prompts[0] != prompts[-1]:
        raise ValueError("has other messages before its `chosen` response than before its `rejected` one.")
    return fields | {"prompt": prompts[0]}


def _join_prompt(prompt: str | list[Message] | None, history: list[Message], role: str) -> str | list[Message]:
    """`history` is the messages before a response in its own column. They may repeat the prompt, or continue it."""
    if prompt is None and not history:
        raise ValueError("has no value for 'prompt'.")
    if prompt is None or not history:
        return history or prompt or ""
    turns = to_messages(prompt, "user")
    contents = [turn["content"].strip() for turn in history]
    if all(turn["content"].strip() in contents for turn in turns):
        return history
    if history[0]["role"] in ("system", turns[-1]["role"]):
        raise ValueError(f"has a conversation in `{role}` that neither repeats nor continues its `prompt`.")
    return turns + history
