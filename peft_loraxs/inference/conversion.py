"""Converts a saved adapter to another format: loads it, calls an export, and adds the tokenizer."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Literal

from peft import set_peft_model_state_dict
from peft.utils import SAFETENSORS_WEIGHTS_NAME

from ..data.chat import PLAIN_TEMPLATE
from ..data.rows import DatasetSource
from ..files import read_adapter_files, stage_files
from ..interop import export_compact, export_gguf, export_lora, export_merged, import_checkpoint
from ..interop.authors import check_checkpoint_layout
from ..interop.exports import save_generation_config
from ..interop.hub import TOKENIZER_FILES, copy_files, resolve_adapter_directory
from ..interop.sentence_encoders import ENCODER_FILES
from ..tasks.base import Metrics
from .evaluation import EvaluationOptions
from .loading import AdapterSource, LoadedAdapter, ModelOptions


def convert_adapter(
    adapter: AdapterSource,
    output_dir: str,
    format: Literal["lora", "merged", "compact", "gguf"] = "lora",
    name: str | None = None,
    bits: Literal[8, 4, 2] | None = None,
    dataset: DatasetSource | None = None,
    **options: object,
) -> Metrics:
    """Write the adapter in another format.

    Args:
        adapter: An adapter's directory or Hub id, or a bank.
        output_dir: A new directory.
        format: compact is a LoRA-XS adapter with R in few bits. The others load without peft_loraxs: lora in PEFT
            and vLLM, gguf in llama.cpp, and merged as a full model.
        name: The entry of that bank.
        bits: For compact. By default, 4.
        dataset: For compact: report the loss on this data before and after rounding.
    """
    if format != "compact" and (bits or dataset is not None):
        raise ValueError("`bits=` and `dataset=` have no effect without `format='compact'`. Leave them out.")
    settings = EvaluationOptions(**options)  # type: ignore[arg-type]
    if format == "merged" and (settings.load_in_4bit or settings.load_in_8bit):
        raise ValueError(
            "A merge into quantized weights loses most of the update. "
            "Leave out `load_in_4bit=True` and `load_in_8bit=True`."
        )
    settings.dtype = settings.dtype or ("auto" if format == "merged" else None)
    with _stage_new_directory(output_dir) as staging:
        loaded = settings.load_adapter(adapter, name)
        if format == "compact":
            return _write_compact(loaded, staging, bits or 4, dataset, settings)
        copy_files(loaded.directory, staging, ENCODER_FILES if format == "lora" else ())
        model = loaded.model
        tokenizer = None
        if format == "gguf":
            export_gguf(model, staging)
            return {}
        if model.main_input_name == "input_ids":
            tokenizer = settings.load_tokenizer(model, loaded.directory)
            if getattr(model.active_peft_config, "stop_token_ids", None):
                tokenizer.chat_template = tokenizer.chat_template or PLAIN_TEMPLATE
        if format == "merged":
            export_merged(model, staging, tokenizer, in_place=True)
            return {}
        export_lora(model, staging)
        if tokenizer is not None:
            tokenizer.save_pretrained(staging)
        if model.can_generate():
            save_generation_config(model.generation_config, staging)
        return {}


def convert_checkpoint(adapter: str, output_dir: str, **options: object) -> None:
    """Convert a checkpoint of the LoRA-XS authors' code.

    Args:
        adapter: The checkpoint's directory or Hub id.
        output_dir: A new directory.
    """
    directory = resolve_adapter_directory(adapter)
    check_checkpoint_layout(adapter, *read_adapter_files(directory))
    with _stage_new_directory(output_dir) as staging:
        base, _ = ModelOptions(**options).load_base_for_directory(directory)  # type: ignore[arg-type]
        import_checkpoint(base, directory).save_pretrained(str(staging))


def _write_compact(
    loaded: LoadedAdapter, directory: Path, bits: int, dataset: DatasetSource | None, options: EvaluationOptions
) -> Metrics:
    model = loaded.model
    export_compact(model, directory, bits)
    copy_files(loaded.directory, directory, (*TOKENIZER_FILES, *ENCODER_FILES))
    if dataset is None:
        return {}
    task = options.load_task(loaded, options)
    examples = options.build_examples(task, dataset)
    metrics = options.compute_metrics(task, examples, "exact")
    set_peft_model_state_dict(model, read_adapter_files(directory)[1])
    size = (directory / SAFETENSORS_WEIGHTS_NAME).stat().st_size
    return metrics | options.compute_metrics(task, examples, "compact") | {"bytes": size}


@contextmanager
def _stage_new_directory(output_dir: str) -> Iterator[Path]:
    directory = Path(output_dir).expanduser()
    if directory.exists() and (not directory.is_dir() or any(directory.iterdir())):
        raise FileExistsError(f"{output_dir} is not empty. Choose another `output_dir=`.")
    with stage_files(directory) as staging:
        yield staging
