"""What a base checkpoint holds besides its text model: other modalities."""

from transformers import MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING, AutoConfig, PreTrainedConfig, PreTrainedModel


def load_multimodal_config(model: PreTrainedModel) -> PreTrainedConfig | None:
    """Return the config of the model's vision-language checkpoint. `model` may be only its text model."""
    config = getattr(model, "config", None)
    if getattr(config, "base_config_key", None) == "text_config" and model.name_or_path:
        config = AutoConfig.from_pretrained(model.name_or_path)
    return config if type(config) in MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING else None


def is_multimodal_checkpoint(model: PreTrainedModel) -> bool:
    return load_multimodal_config(model) is not None
