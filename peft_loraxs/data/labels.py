"""Labels as users write them: names, integers, scores, or several names for one text."""

import ast
import math
import re
import unicodedata
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from functools import cached_property, lru_cache
from typing import Any

from torch import Tensor
from transformers import PreTrainedConfig

from .rows import NamedClass, Row, is_blank

MAX_CLASSES = 10_000
SINGLE = "single_label_classification"
MULTIPLE = "multi_label_classification"
SCORES = "regression"
RELEVANCE = ["relevance"]
_NUMBER = re.compile(r"[+-]?(\d+([.,]\d*)?|[.,]\d+)(e[+-]?\d+)?")
_INTEGER = re.compile(r"([+-]?(?:0|[1-9]\d{0,99}))(?:[.,]0+)?")  # "007" is a name
_THOUSANDS_OR_DECIMAL = re.compile(r"[+-]?[1-9]\d{0,2},\d{3}")
_SEPARATORS = re.compile(r"[,;|]")
_POSSIBLE_SEPARATORS = re.compile(r"[,;|]|(?<=\w) ?# ?(?=\w)")  # as "C#" is one name
_UNLIKELY_SEPARATORS = re.compile(r" ?[/+&] ?| and | ")
_QUOTED = re.compile(r"""'(?:[^'\\]|\\.)*+'|"(?:[^"\\]|\\.)*+\"""")
_COLLECTION = re.compile(r"""[\[({](?=.*[,;|'"]).*[\])}]|\[ ?[\d.]+( [\d.]+)+ ?\]""")


@dataclass
class Labels:
    classes: list[str] | None  # None for scores
    problem_type: str = SINGLE
    minus_one: str | None = None  # what the label -1 means: "label" or "unlabelled"

    @classmethod
    def from_rows(
        cls,
        rows: Iterable[Row],
        problem_type: str | None = None,
        minus_one: str | None = None,
        min_classes: int = 2,
        known_classes: Sequence[str] = (),
    ) -> Labels:
        """Integers and names are classes, other numbers are scores, and lists are several classes."""
        summary = _LabelSummary()
        for row in rows:
            summary.add_row(row, problem_type)
        problem_type = problem_type or (MULTIPLE if summary.has_lists else SCORES if summary.fractions else SINGLE)
        minus_one = minus_one or summary.infer_minus_one(problem_type)
        if problem_type == SCORES:
            return cls(None, SCORES, minus_one)
        classes = summary.list_classes(problem_type, minus_one)
        if summary.is_ambiguous(problem_type):
            _reject_joined_classes(summary.source, classes, known_classes)
        if not (minimum := 1 if problem_type == MULTIPLE else min_classes) <= len(classes) <= MAX_CLASSES:
            raise ValueError(
                f"{summary.source} has {len(classes)} distinct label(s). A classifier needs {minimum} to {MAX_CLASSES}."
            )
        return cls(classes, problem_type, minus_one)

    @classmethod
    def from_names(cls, names: Sequence[str], problem_type: str | None, minus_one: str | None = None) -> Labels:
        problem_type = problem_type or (SCORES if len(names) == 1 else SINGLE)
        return cls(None if problem_type == SCORES else list(names), problem_type, minus_one)

    @classmethod
    def from_config(cls, config: PreTrainedConfig, minus_one: str | None = None) -> Labels:
        names = [str(config.id2label[index]) for index in range(config.num_labels)]  # type: ignore[index, arg-type]
        return cls.from_names(names, config.problem_type, minus_one)

    @property
    def names(self) -> list[str]:
        """One for each output."""
        return self.classes or ["score"]

    @property
    def is_relevance(self) -> bool:
        """True for a reranker's single logit, which is trained on the labels 0 and 1."""
        return self.classes == RELEVANCE and self.problem_type == MULTIPLE

    @cached_property
    def _indices(self) -> dict[int | str, int]:
        names = list(enumerate(self.classes or []))
        return {index: index for index, name in names if name == f"LABEL_{index}"} | {
            normalize_label(name): i for i, name in names
        }

    def find_index(self, name: str) -> int | None:
        return self._indices.get(normalize_label(name))

    def extend_classes(self, names: Iterable[str]) -> Labels:
        """These classes in their order, then the new ones."""
        new = [name for name in names if self.find_index(name) is None]
        return Labels(self.classes and self.classes + new, self.problem_type, self.minus_one)

    def encode_label(self, row: Row, allow_unknown: bool = False) -> int | float | list[float] | None:
        """What the model takes as `labels`, or None for an unlabelled row. An unknown class is -1, if allowed."""
        if self.is_relevance:
            text = _get_single_label(row)
            relevance = {"true": 1.0, "false": 0.0}.get(text.lower(), _parse_number(row, text))
            if relevance is None or not 0 <= relevance <= 1:
                raise ValueError(f"{row.location} has the label {text!r}, and a reranker takes a number from 0 to 1.")
            return [relevance]
        if self.problem_type == MULTIPLE:
            chosen = {self._require_index(row, name, allow_unknown) for name in _get_label_list(row)}
            return [float(index in chosen) for index in range(len(self.classes or []))]
        text = _get_single_label(row)
        is_label = self.minus_one == "label"
        if normalize_label(text) == -1 and not is_label and self.find_index(text) is None:
            return None
        if self.classes is not None:
            return self._require_index(row, text, allow_unknown)
        if (number := _parse_number(row, text)) is None:
            raise ValueError(f"{row.location} has the label {text!r}, which is not a number.")
        return number

    def _require_index(self, row: Row, name: str, allow_unknown: bool) -> int:
        if (index := self.find_index(name)) is None and not allow_unknown:
            raise ValueError(f"{row.location} has the label {name!r}, which is not among {str(self.classes)[:200]}.")
        return -1 if index is None else index


@dataclass(frozen=True)
class Classification:
    """A classifier's result for one text. Fields that do not apply to its problem type are None."""

    label: str | None = None  # the most probable class
    probabilities: dict[str, float] | None = None
    labels: list[str] | None = None  # where several classes can apply: those with a probability above 0.5
    score: float | None = None  # of a regressor or a reranker
    is_out_of_scope: bool | None = None  # whether the text is unlike every class. None for an uncalibrated adapter.

    @classmethod
    def from_logits(cls, logits: Tensor, labels: Labels) -> Classification:
        if labels.classes is None:
            return cls(score=float(logits[0]))
        if labels.is_relevance:
            relevance = float(logits[0].sigmoid())
            return cls(str(int(relevance > 0.5)), {"0": 1 - relevance, "1": relevance}, score=float(logits[0]))
        logits = logits[: len(labels.classes)]
        is_multiple = labels.problem_type == MULTIPLE
        values = (logits.sigmoid() if is_multiple else logits.softmax(0)).tolist()
        probabilities = dict.fromkeys(labels.classes, 0.0)
        for name, value in zip(labels.classes, values, strict=True):  # a pretrained head may repeat a name
            probabilities[name] = max(probabilities[name], value) if is_multiple else probabilities[name] + value
        selected = [name for name, value in probabilities.items() if value > 0.5] if is_multiple else None
        return cls(
            max(probabilities, key=probabilities.__getitem__)
            if not is_multiple
            else labels.classes[int(logits.argmax())],
            probabilities,
            selected,
        )

    def to_dict(self, with_probabilities: bool = False) -> dict[str, object]:
        if self.labels is not None:
            return {"labels": self.labels, "probabilities": self.probabilities, "is_out_of_scope": self.is_out_of_scope}
        fields: dict[str, object] = {} if self.score is None else {"score": self.score}
        if self.label is not None and self.probabilities is not None:
            fields |= {"label": self.label, "probability": self.probabilities[self.label]}
            fields |= {"probabilities": self.probabilities} if with_probabilities else {}
        has_flag = with_probabilities or self.score is None  # a file of scores would get an empty column
        return fields | ({"is_out_of_scope": self.is_out_of_scope} if has_flag else {})


@dataclass
class _LabelSummary:
    """What one pass over the labels finds, in bounded memory."""

    spellings: Counter[str] = field(default_factory=Counter)
    listed: list[str] | None = None  # the dataset's own classes
    source: str = ""
    rows: int = 0
    words: int = 0
    first_word: str = ""
    fractions: bool = False
    other_negatives: bool = False
    has_lists: bool = False
    is_type_given: bool = False
    is_partial: bool = False  # the rows are one user's, and the dataset's list has every user's classes

    def add_row(self, row: Row, problem_type: str | None) -> None:
        value = row.values["label"]
        self.source = row.location.rsplit(",", 2)[0]
        self.is_type_given = bool(problem_type)
        is_list = problem_type == MULTIPLE or (problem_type is None and _parse_list(value) is not None)
        self.rows = self.rows + 1
        self.has_lists = self.has_lists or _parse_list(value) is not None
        for text in _get_label_list(row) if is_list else [_get_single_label(row)]:
            if text in self.spellings or len(self.spellings) <= 10 * MAX_CLASSES or text == "-1":
                self.spellings[text] += 1
            if (number := None if problem_type in (SINGLE, MULTIPLE) else _parse_number(row, text)) is None:
                self.words = self.words + 1
                self.first_word = self.first_word or f"{row.location} has the label {text!r}"
            else:
                self.fractions |= not number.is_integer()
                self.other_negatives |= number < 0 and number != -1
        self.is_partial = "adapter" in row.values
        first = value[0] if isinstance(value, list) and value else value
        if isinstance(first, NamedClass):
            self.listed = first.names
            self.fractions = False

    def is_ambiguous(self, problem_type: str) -> bool:
        """Return True if a class name may really be several names."""
        is_explicit = self.is_type_given if problem_type == SINGLE else self.has_lists
        return not (self.listed or is_explicit)

    def infer_minus_one(self, problem_type: str) -> str | None:
        """Many public sets mark unlabelled rows with -1, but it is also the usual class for a negative review."""
        keys = set(map(normalize_label, self.spellings))
        if -1 not in keys:
            return None
        has_negatives = self.other_negatives or any(isinstance(each, int) and each < -1 for each in keys)
        if not self.listed and (has_negatives or keys == {-1, 1}):
            return "label"
        if not self.listed and (problem_type == SCORES or keys == {-1, 0, 1}):
            raise ValueError(
                f"{self.source} has the label -1, which may be a value or may mark unlabelled rows. Pass `minus_one=` "
                "label or `minus_one='unlabelled'`."
            )
        return "unlabelled"

    def list_classes(self, problem_type: str, minus_one: str | None) -> list[str]:
        if self.listed:
            return [name for name in self.listed if name in self.spellings or not self.is_partial]
        spellings_by_key: dict[int | str, str] = {}
        for spelling, _ in self.spellings.most_common():
            spellings_by_key.setdefault(
                each := normalize_label(spelling), spelling if isinstance(each, str) else str(each)
            )
        if minus_one == "unlabelled":
            spellings_by_key.pop(-1, None)
        if not self.is_type_given and problem_type == SINGLE:
            self._check_plausible()
        return [
            spellings_by_key[each] for each in sorted(spellings_by_key, key=lambda each: (isinstance(each, str), each))
        ]

    def _check_plausible(self) -> None:
        if 0 < self.words < (self.rows - self.spellings["-1"]) / 2:
            raise ValueError(f"{self.first_word} among numbers. Correct it, or pass `problem_type='{SINGLE}'`.")


def _reject_joined_classes(source: str, names: Sequence[str], known_classes: Sequence[str]) -> None:
    known = set(map(normalize_label, known_classes))
    classes = known | set(map(normalize_label, names))
    for name in names:
        likely, unlikely = (
            [normalize_label(part) in classes for part in separators.split(name)]
            for separators in (_POSSIBLE_SEPARATORS, _UNLIKELY_SEPARATORS)
        )
        is_joined = (len(likely) > 1 and any(likely)) or (len(unlikely) > 1 and all(unlikely))
        if (is_joined or _COLLECTION.fullmatch(name)) and normalize_label(name) not in known:
            raise ValueError(
                f"{source} has the label {name!r:.200}, which may be one class or several. For one, pass "
                f'`problem_type=\'{SINGLE}\'`. For several, write a JSON list such as ["a", "b"], or separate them '
                f"with commas and pass `problem_type='{MULTIPLE}'`."
            )


@lru_cache(maxsize=4 * MAX_CLASSES)
def normalize_label(name: str) -> int | str:
    """The same for all spellings of one class."""
    text = _normalize_spelling(name).casefold().replace("\N{MINUS SIGN}", "-")
    return int(match[1]) if (match := _INTEGER.fullmatch(text)) else text.rstrip(".") or text


def _normalize_spelling(value: object) -> str:
    return " ".join(unicodedata.normalize("NFKC", str(value)).split())


def _get_single_label(row: Row) -> str:
    value = row.values["label"]
    if is_blank(value):
        raise ValueError(f"{row.location} has no value for 'label'.")
    if isinstance(value, list | dict | bytes):
        raise ValueError(f"{row.location} has a {type(value).__name__} as its label, where one plain value belongs.")
    return _normalize_spelling(value)


def _parse_list(value: object) -> list[Any] | None:
    """A table's cell spells a list as JSON, as Python does, or as NumPy does, with no commas."""
    if isinstance(value, str) and value.startswith("[") and value.rstrip().endswith("]") and len(value) < 100_000:
        try:
            is_numpy = not _QUOTED.sub("", value).strip("[] \n")
            value = list(map(ast.literal_eval, _QUOTED.findall(value))) if is_numpy else ast.literal_eval(value)
        except ValueError, SyntaxError, RecursionError, MemoryError:
            return None
    return value if isinstance(value, list) else None


def _get_label_list(row: Row) -> Sequence[str]:
    value = row.values["label"]
    if (items := _parse_list(value)) is None:
        if _COLLECTION.fullmatch(_normalize_spelling(value)):
            raise ValueError(
                f'{row.location} has the label {value!r:.200}. Write it as a JSON list, such as ["a", "b"].'
            )
        items = [] if is_blank(value) else _SEPARATORS.split(str(value))
    if len(items) > 1 and all(isinstance(item, int | float) and item in (0, 1) for item in items):
        if len(items) == 2 and items[0] != items[1]:
            raise ValueError(
                f"{row.location} has the labels {items}, which may be class ids or flags. Use class names."
            )
        return [str(index) for index, is_set in enumerate(items) if is_set]  # a flag for each class
    if any(re.fullmatch(r"-?0?\.\d*[1-9]\d*", str(x).strip()) or (isinstance(x, float) and x % 1) for x in items):
        raise ValueError(
            f"{row.location} has the labels {items!s:.200}, which look like probabilities or scores. A list must hold "
            "class names, or a 0 or a 1 for each class."
        )
    if any(isinstance(item, list | dict) for item in items):
        raise ValueError(f"{row.location} has a list of labels that are not plain values.")
    return [_normalize_spelling(item) for item in items if not is_blank(item)]


def _parse_number(row: Row, text: str) -> float | None:
    text = text.lower().replace("\N{MINUS SIGN}", "-")
    if _THOUSANDS_OR_DECIMAL.fullmatch(text):
        raise ValueError(
            f"{row.location} has the label {text}, whose comma is ambiguous. Write it with a decimal point."
        )
    number = float(text.replace(",", ".")) if _NUMBER.fullmatch(text) else None
    if text == "nan" or (number is not None and not math.isfinite(number)):
        raise ValueError(f"{row.location} has the label {text}, which is not a finite number.")
    return number
