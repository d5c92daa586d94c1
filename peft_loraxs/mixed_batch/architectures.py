"""The architectures on which a mixed batch may run in one pass.

That needs each sample's rows to be adjacent, equally many and in order at every adapted layer. XLNet puts time first,
and LLaVA has a row for each image, so nothing is assumed: a model is listed only if tests/mixed_batch shows it.
"""

from transformers import PreTrainedModel

from ..layers import LoraXSLinear, get_adapted_layers
from ..layers.heads import get_module_wrappers

_LISTED = """
albert apertus arcee bart beit bert biogpt bloom camembert codegen cohere cohere2 data2vec-text dinov2 distilbert
electra ernie ernie4_5 exaone4 falcon gemma gemma2 gemma3_text glm glm4 gpt2 gpt_bigcode gpt_neo gpt_neox gpt_oss gptj
granite granitemoe helium lfm2 llama m2m_100 marian mbart ministral mistral mixtral mpnet mpt mt5 nemotron olmo olmo2
olmo3 olmoe opt pegasus persimmon phi phi3 qwen2 qwen2_moe qwen3 qwen3_moe roberta seed_oss smollm3 stablelm
starcoder2 t5 umt5 vit xglm xlm-roberta
"""
ONE_PASS_MODEL_TYPES = frozenset(_LISTED.split())


def has_length_dependent_rope(root: PreTrainedModel) -> bool:
    """With LongRoPE or dynamic scaling, the longest row of a batch selects the frequencies for all its rows."""
    parameters = str(getattr(root.config.get_text_config(), "rope_parameters", None))
    return "longrope" in parameters or "dynamic" in parameters


def supports_one_pass(root: PreTrainedModel) -> bool:
    is_upstream = isinstance(root, PreTrainedModel) and type(root).__module__.startswith("transformers.models.")
    if not is_upstream or root.config.model_type not in ONE_PASS_MODEL_TYPES or has_length_dependent_rope(root):
        return False
    body = "" if root.base_model is root else f"{root.base_model_prefix}."
    # Heads may pick some tokens out, and position embeddings have no batch axis.
    per_sample = (root.get_input_embeddings(), root.get_output_embeddings())
    return all(
        isinstance(layer, LoraXSLinear) and (layer.name.startswith(body) or layer in per_sample)
        for layer in get_adapted_layers(root)
    ) and all(
        wrapper in per_sample or "pooler" in name.split(".") or not name.startswith(body)
        for name, wrapper in get_module_wrappers(root).items()
    )
