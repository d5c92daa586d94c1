"""The configuration of a LoRA-XS adapter, and its validation: it may come from an untrusted repository."""

import json
import math
import re
import subprocess
import sys
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import lru_cache
from numbers import Integral, Real
from typing import Any, Literal

from peft import PeftConfig

from .compat.patches import LORAXS, wrap_method

FORMAT_VERSION = 5
_ENCODER_SETTING_TYPES = {
    "prompts": dict,
    "default_prompt_name": str | None,
    "max_seq_length": int | None,
    "do_lower_case": bool,
    "strip_text": bool,
}
# Embeddings of these formats may be stored, so they keep the preprocessing with which they were computed.
_FORMAT_4_ENCODER_SETTINGS = {
    "default_prompt_name": None,
    "max_seq_length": None,
    "do_lower_case": False,
    "strip_text": True,
}
POOLING_MODES = ("mean", "cls", "lasttoken", "max")
PROBLEM_TYPES = (None, "regression", "single_label_classification", "multi_label_classification")
_MAX_ITEMS = {"rank_pattern": 2_000, "alpha_pattern": 2_000, "modules_to_save": 400, "layers_pattern": 400}
_MAX_NAMES = 20_000
_NAME_FIELDS = ("target_modules", "exclude_modules", "target_parameters", "modules_to_save", "layers_pattern")
MAX_PATTERN_CHARACTERS = 100_000
_SECONDS_TO_MATCH = 3
_TRIAL = """
import json, re, sys
patterns, names = json.load(sys.stdin)
for pattern in map(re.compile, patterns):
    for name in names:
        pattern.fullmatch(name), pattern.fullmatch(name + chr(10))  # the second cannot stop early at a match
"""


@dataclass
class LoraXSConfig(PeftConfig):
    """`y = Wx + (lora_alpha / r) · UΣRVᵀx`, where only R (r × r) is trained.

    Fields shared with `LoraConfig` mean the same, but have other defaults.

    Args:
        r: The rank. It is cut to a layer's smaller side.
        lora_alpha: None means each layer's own rank, so a scale of 1.
        lora_dropout: Dropout on the adapter's input.
        target_modules: Name endings or a regex. None means every linear layer but output heads and poolers, where
            LoRA would take only the attention's query and value.
        exclude_modules: Name endings or a regex to leave out.
        target_parameters: Fused expert weights to adapt, such as `["experts.down_proj"]`.
        modules_to_save: Modules to train and save in full, such as a task head.
        layers_to_transform: The indices of the blocks to adapt.
        layers_pattern: The name of the list that holds the blocks.
        rank_pattern: Another r for the layers that match each key.
        alpha_pattern: Another lora_alpha for the layers that match each key.
        init_weights: True starts R at zero, which leaves the model unchanged. False draws it at random.
            "identity" doubles the top singular values.
        svd_algorithm: "auto" is a converged truncated SVD, "exact" a full one in float64.
        save_basis: Store U, Σ and V in the file, which makes it as large as LoRA's and its load free of any SVD.
        labels: A classifier's class names. They are taken from the model's config, and a load puts them back.
        problem_type: A classifier's `problem_type`, which is kept in the same way.
        stop_token_ids: Tokens that end a completion of this adapter, besides the base model's own.
        pooling: How token states become one normalized feature vector, for a classifier's last layer or as an
            embedding. None keeps the architecture's own pooling.
        identity_layers: Square linear layers of the head that are fixed at the identity, and so are not saved.
        encoder_settings: For embeddings: `prompts`, `default_prompt_name`, `max_seq_length`, `do_lower_case` and
            `strip_text`. Those that it lacks come from the base checkpoint's sentence-transformers files.
        configure_trainer: Whether a Trainer without a chosen optimizer uses `create_optimizer` and
            `disable_base_dropout`. It is not saved: for a loaded adapter, set it on `peft_config`.
        format_version: The file format, set by the library.
    """

    r: int = 16
    lora_alpha: float | None = None
    lora_dropout: float = 0.0
    target_modules: list[str] | set[str] | str | None = None
    exclude_modules: list[str] | set[str] | str | None = None
    target_parameters: list[str] | None = None
    modules_to_save: list[str] | None = None
    layers_to_transform: list[int] | int | None = None
    layers_pattern: list[str] | str | None = None
    rank_pattern: dict[str, int] = field(default_factory=dict)
    alpha_pattern: dict[str, float] = field(default_factory=dict)
    init_weights: bool | Literal["identity"] = True
    svd_algorithm: Literal["auto", "exact"] = "auto"
    save_basis: bool = False
    format_version: int = FORMAT_VERSION
    labels: list[str] | None = None
    problem_type: str | None = None
    stop_token_ids: list[int] | None = None
    pooling: str | None = None
    identity_layers: list[str] | None = None
    encoder_settings: dict[str, Any] | None = None
    configure_trainer: bool = True

    def __post_init__(self) -> None:
        super().__post_init__()
        self.peft_type = LORAXS
        self.rank_pattern = self.rank_pattern or {}
        self.alpha_pattern = self.alpha_pattern or {}
        self.validate_fields()
        if self.format_version < 5 and self.task_type in (None, "FEATURE_EXTRACTION"):
            self.encoder_settings = dict(_FORMAT_4_ENCODER_SETTINGS)
        self.format_version = FORMAT_VERSION  # the tensors tell their own format, and saving writes the newest
        if isinstance(self.target_modules, list | tuple):
            self.target_modules = set(self.target_modules)
        if isinstance(self.exclude_modules, list | tuple):
            self.exclude_modules = set(self.exclude_modules)

    def to_dict(self) -> dict[str, Any]:
        return {name: value for name, value in super().to_dict().items() if name != "configure_trainer"}

    def get_rank(self, layer_name: str) -> int:
        return find_first_match(self.rank_pattern, layer_name, self.r)

    def get_scaling(self, layer_name: str, rank: int) -> float:
        alpha = find_first_match(self.alpha_pattern, layer_name, self.lora_alpha)
        return 1.0 if alpha is None else alpha / rank

    def check_patterns(self, module_names: Iterable[str]) -> None:
        """Call this before any pattern meets these names: a downloaded regex could take years to fail."""
        full_patterns = [value for value in (self.target_modules, self.exclude_modules) if isinstance(value, str)]
        blocks = [self.layers_pattern] if isinstance(self.layers_pattern, str) else self.layers_pattern or []
        parts = [*self.rank_pattern, *self.alpha_pattern, *(self.modules_to_save or []), *blocks]
        reject_slow_patterns(full_patterns, parts, module_names)

    def validate_fields(self) -> None:
        _require_value(_is_integer(self.format_version, 1), "format_version", self.format_version, "a positive integer")
        if self.format_version > FORMAT_VERSION:
            raise ValueError(
                f"This adapter has format_version {self.format_version}, and this release reads up to "
                f"{FORMAT_VERSION}. Upgrade peft_loraxs to load this newer format."
            )
        for name in ("rank_pattern", "alpha_pattern", "layers_to_transform", *_NAME_FIELDS):
            value = getattr(self, name)
            max_count = _MAX_ITEMS.get(name, _MAX_NAMES)
            if isinstance(value, list | tuple | set | dict) and len(value) > max_count:
                raise ValueError(f"{name} has {len(value):,} entries, and may have {max_count:,}.")
            if len(str(value)) > MAX_PATTERN_CHARACTERS * (1 if isinstance(value, str) else 10):
                raise ValueError(f"{name} is too long, with {len(str(value)):,} characters.")
        for name in ("rank_pattern", "alpha_pattern"):
            _require_value(isinstance(getattr(self, name), dict), name, getattr(self, name), "a dict")
            for key in getattr(self, name):
                _require_value(_is_regex(key), f"each key of {name}", key, "a regex")
        ranks = {"r": self.r} | {f"rank_pattern[{key!r}]": rank for key, rank in self.rank_pattern.items()}
        for name, rank in ranks.items():
            _require_value(_is_integer(rank, 1), name, rank, "a positive integer")
        alphas = {f"alpha_pattern[{key!r}]": alpha for key, alpha in self.alpha_pattern.items()}
        for name, alpha in ({"lora_alpha": self.lora_alpha} | alphas).items():
            _require_value(alpha is None or (_is_number(alpha) and alpha > 0), name, alpha, "a positive number")
        dropout = self.lora_dropout
        _require_value(_is_number(dropout) and 0 <= dropout < 1, "lora_dropout", dropout, "at least 0 and below 1")
        init = self.init_weights
        _require_value(isinstance(init, bool) or init == "identity", "init_weights", init, 'True, False or "identity"')
        settings = self.encoder_settings or {}
        has_valid_settings = isinstance(settings, dict) and all(
            isinstance(value, _ENCODER_SETTING_TYPES.get(name, ())) for name, value in settings.items()
        )
        for name, is_valid, expected in (
            ("svd_algorithm", self.svd_algorithm in ("auto", "exact"), '"auto" or "exact"'),
            ("save_basis", isinstance(self.save_basis, bool), "True or False"),
            ("configure_trainer", isinstance(self.configure_trainer, bool), "True or False"),
            ("labels", _is_list_of(self.labels, str), "a list of class names"),
            ("problem_type", self.problem_type in PROBLEM_TYPES, f"one of {PROBLEM_TYPES}"),
            ("stop_token_ids", _is_list_of(self.stop_token_ids, int), "a list of token ids"),
            ("pooling", self.pooling in (None, *POOLING_MODES), f"one of {POOLING_MODES}"),
            ("identity_layers", _is_list_of(self.identity_layers, str), "a list of names"),
            ("encoder_settings", has_valid_settings, f"a dict of {list(_ENCODER_SETTING_TYPES)}"),
        ):
            _require_value(is_valid, name, getattr(self, name), expected)
        self._validate_targets()

    def _validate_targets(self) -> None:
        for name in _NAME_FIELDS:
            value = getattr(self, name)
            is_list = isinstance(value, list | tuple | set) and all(isinstance(item, str) for item in value)
            if name in ("target_parameters", "modules_to_save"):
                _require_value(value is None or is_list, name, value, "a list of names")
            else:
                _require_value(value is None or is_list or _is_regex(value), name, value, "a list of names or a regex")
        blocks = self.layers_to_transform
        indices = [] if blocks is None else blocks if isinstance(blocks, list) else [blocks]
        _require_value(
            all(_is_integer(i, 0) for i in indices), "layers_to_transform", blocks, "an index or a list of them"
        )
        if self.layers_pattern and blocks is None:
            raise ValueError("layers_pattern needs layers_to_transform.")


def _accept_no_bias(init: Callable[..., None], *args: object, bias: str = "none", **fields: Any) -> None:
    # Most calls written for LoraConfig pass `bias="none"`. A field of that name would tell PEFT that biases can train.
    if bias != "none":  # TypeError is how PEFT's other methods reject the argument
        raise TypeError(f'LoRA-XS trains no biases: bias must be "none", not {bias!r}.')
    init(*args, **fields)


wrap_method(LoraXSConfig, "__init__", _accept_no_bias)


def _require_value(is_valid: bool, name: str, value: object, expected: str) -> None:
    if not is_valid:
        raise ValueError(f"{name} must be {expected}, not {value!r:.200}.")


def _is_list_of(value: object, kind: type) -> bool:
    return value is None or (isinstance(value, list) and all(isinstance(item, kind) for item in value))


def _is_number(value: object) -> bool:
    return isinstance(value, Real) and not isinstance(value, bool) and math.isfinite(value)


def _is_integer(value: object, minimum: int) -> bool:
    return isinstance(value, Integral) and not isinstance(value, bool) and int(value) >= minimum


def _is_regex(value: str) -> bool:
    try:
        re.compile(value)
    except re.error, TypeError, OverflowError, RecursionError:
        return False
    return True


def find_first_match(values: Mapping[str, Any], layer_name: str, default: Any) -> Any:
    """The value of the first key that matches the end of the name, as in PEFT's `rank_pattern`."""
    return next((value for key, value in values.items() if _compile_suffix_pattern(key).match(layer_name)), default)


@lru_cache(maxsize=4096)  # re's own cache is too small for a key for each layer
def _compile_suffix_pattern(key: str) -> re.Pattern[str]:
    return re.compile(rf"(.*\.)?({key})$")


def reject_slow_patterns(full_patterns: Sequence[str], parts: Sequence[str], names: Iterable[str]) -> None:
    """Try the patterns in a process that can be stopped. A running regex cannot be interrupted in any other way.

    `full_patterns` must match an entire name, and `parts` may match after any dot.
    """
    trials = [pattern for pattern in full_patterns if _can_backtrack(pattern)]
    trials += [rf"(.*\.)?({pattern})" for pattern in parts if _can_backtrack(pattern)]
    if not trials:
        return
    command = [sys.executable, "-I", "-S", "-c", _TRIAL]
    job = json.dumps([trials, list(names)])
    try:
        subprocess.run(command, input=job, text=True, capture_output=True, timeout=_SECONDS_TO_MATCH)
    except subprocess.TimeoutExpired:
        raise ValueError(
            f"The config's regexes, such as {max(trials, key=len):.100}, take over {_SECONDS_TO_MATCH} seconds to "
            "match this model's names. Simplify target_modules, exclude_modules, modules_to_save and the patterns."
        ) from None


def _can_backtrack(pattern: str) -> bool:
    return "(" in pattern or len(re.findall(r"[*+?{]", pattern)) > 2
