"""A bank's adapters in the mixed batches of one model."""

import copy
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, cast

import numpy as np
import torch
from peft import PeftModel, get_peft_model, set_peft_model_state_dict
from torch import Tensor, nn
from torch.nn.utils.rnn import pad_sequence
from transformers import PreTrainedModel

from ..checkpoint.base_check import check_base
from ..checkpoint.loading import save_model_state, track_load
from ..checkpoint.model_state import get_base_model, has_state
from ..checkpoint.vectors import AdapterVector, to_plain_tensor
from ..compat import weights
from ..compat.torch_internals import copy_with_parameters
from ..layers import LayerAdapter, get_adapted_layers
from ..layers.adapter import find_bases
from ..layers.heads import (
    RowwiseLinear,
    build_identity_tensors,
    get_class_layer_name,
    get_module_wrappers,
    set_head_pooling,
)
from ..layers.route import AdapterRoute
from ..mixed_batch.calls import group_rows_by_name
from ..mixed_batch.planning import Plan
from ..tuner import LoraXSModel
from .schema import BankSchema

if TYPE_CHECKING:
    from sentence_transformers import SentenceTransformer

Fetch = Callable[[Iterable[str]], Mapping[str, AdapterVector]]


def attach_bank[Model: nn.Module](schema: BankSchema, fetch_vectors: Fetch, model: Model) -> PeftModel | Model:
    if hasattr(type(model), "transformers_model"):  # a SentenceTransformer
        _attach_to_sentence_transformer(schema, fetch_vectors, cast("SentenceTransformer", model))
        return model
    with track_load() as change:
        peft_model = model if isinstance(model, PeftModel) else _wrap_base_model(schema, model)
        if not isinstance(peft_model.base_model, LoraXSModel):
            raise ValueError("A bank attaches to a LoRA-XS model or to a bare base model.")
        save_model_state(change, peft_model, peft_model.active_adapters[0])
        peft_model.base_model.adapter_source = Attachment(schema, fetch_vectors, get_base_model(peft_model))
    return peft_model


def _wrap_base_model(schema: BankSchema, model: nn.Module) -> PeftModel:
    config, saved = schema.build_adapter(schema.build_zero_vector())
    config.base_model_name_or_path = None
    config.init_weights = True
    peft_model = get_peft_model(model, config).eval()
    set_peft_model_state_dict(peft_model, saved.to_state_dict())
    return peft_model


def _attach_to_sentence_transformer(schema: BankSchema, fetch_vectors: Fetch, model: SentenceTransformer) -> None:
    """`encode` gains `adapter_names`. It sorts its inputs by length, so it is called once for each name."""
    root: PreTrainedModel = model.transformers_model
    with track_load() as change:
        if not has_state(root):
            _wrap_base_model(schema, root)  # which changes `root` in place
        save_model_state(change, root, next(iter(root.peft_config)))
        attachment = Attachment(schema, fetch_vectors, root)
    encode: Callable = type(model).encode

    def encode_by_name(
        texts: Sequence[str], *args: object, adapter_names: Sequence[str] | None = None, **options: object
    ) -> object:
        if adapter_names is None:
            return encode(model, texts, *args, **options)
        if isinstance(texts, str) or len(texts) != len(adapter_names):
            raise ValueError("adapter_names needs a list of texts, and one name for each.")
        plan = Plan(root, adapter_names, attachment)
        embeddings = dict[int, object]()
        for name, rows in group_rows_by_name(plan.names).items():
            with plan.build_route([name]).activate():
                result = encode(model, [texts[row] for row in rows], *args, **options)
            embeddings.update(zip(rows, result, strict=True))
        combine: Callable = (
            torch.stack if isinstance(result, Tensor) else np.stack if isinstance(result, np.ndarray) else list
        )
        return combine([embeddings[row] for row in range(len(texts))])

    vars(model)["encode"] = encode_by_name


class Attachment:
    """The bank's bases, as found on this model's weights. None of it is a PEFT adapter."""

    def __init__(self, schema: BankSchema, fetch_vectors: Fetch, root: PreTrainedModel) -> None:
        self.schema = schema
        self.fetch_vectors = fetch_vectors
        self.config = schema.build_config()
        layers = {layer.name: layer for layer in get_adapted_layers(root)}
        self.config.check_patterns(layers)
        self.adapters = []
        requests = []
        for spec in schema.layers:
            layer = layers.get(spec.name)
            if layer is None or layer.get_slots(["weight"])[0].shape != (spec.out_features, spec.in_features):
                raise ValueError(
                    f"The bank adapts {spec.name} with shape {spec.out_features, spec.in_features}, and this model "
                    "does not. It is another base model, or has other targets: attach the bank to the bare base model."
                )
            shape_only = torch.empty(spec.rank, spec.rank, device="meta")
            self.adapters.append(LayerAdapter(shape_only, self.config, spec.name, ["weight"]))
            requests.append(layer.build_basis_request(self.adapters[-1], schema.shared.records[spec.name]))
        self.layers = [layers[spec.name] for spec in schema.layers]
        _check_heads(root, schema.shared.others)
        for adapter, bases in find_bases(requests, warn=not check_base(root, schema.shared.base, {})).items():
            adapter.set_bases(bases)
        for name in list(root.peft_config):
            self._share_bases(root, name)
        self.class_layer = get_class_layer_name(root)
        self.identity_tensors = build_identity_tensors(root, self.config)

    def __deepcopy__(self, memo: dict[int, object]) -> Attachment:
        """A copy of the model serves from the same bank."""
        duplicate = copy.copy(self)
        duplicate.adapters, duplicate.layers = copy.deepcopy((self.adapters, self.layers), memo)
        return duplicate

    @property
    def device(self) -> torch.device:
        return self.layers[0].get_device("weight")

    def _share_bases(self, model: PreTrainedModel, adapter_name: str) -> None:
        """An untrained adapter like the bank's takes its bases and scale, so that vectors can pass between the two."""
        adapters = {layer.name: layer.adapters[adapter_name] for layer in get_adapted_layers(model, adapter_name)}
        if {name: adapter.rank for name, adapter in adapters.items()} != {x.layer_name: x.rank for x in self.adapters}:
            return
        if any(basis.is_given for adapter in adapters.values() for basis in adapter.bases):
            return
        if any(weights.read_parameter(adapter).any() for adapter in adapters.values()):
            return
        config = model.peft_config[adapter_name] = copy.copy(model.peft_config[adapter_name])
        config.lora_alpha = self.config.lora_alpha
        config.alpha_pattern = self.config.alpha_pattern
        for source in self.adapters:
            adapter = adapters[source.layer_name]
            adapter.set_bases(source.bases)
            adapter.config = config
            adapter.scaling = source.scaling
            adapter.configured_scaling = source.scaling

    def add_rows(self, route: AdapterRoute, root: nn.Module, vectors: Mapping[int, AdapterVector]) -> None:
        """Send each of these rows through its vector and that vector's head."""
        values = torch.stack(list(map(to_plain_tensor, vectors.values())))
        if not values.is_cpu or values[:, 0].any() or values.any():  # a classifier's R is often zero
            self.add_matrices(route, list(vectors), values)
        heads = {row: vector.head["tensors"] for row, vector in vectors.items() if vector.head is not None}
        distinct = list({id(tensors): tensors for tensors in heads.values()}.values())
        if len(distinct) > 1 and self._differ_only_in_classes(distinct):
            self._add_stacked_head(route, root, heads)
            return
        for tensors in distinct:
            self.add_head(route, root, [row for row, other in heads.items() if other is tensors], tensors)

    def _differ_only_in_classes(self, heads: Sequence[Mapping[str, Tensor]]) -> bool:
        """Entries share the tensor objects of the bank's default head."""
        keys = [key for key in heads[0] if key.rpartition(".")[0] != self.class_layer]
        return f"{self.class_layer}.weight" in heads[0] and all(
            head[key] is heads[0][key] for head in heads for key in keys
        )

    def _add_stacked_head(
        self, route: AdapterRoute, root: nn.Module, heads: Mapping[int, Mapping[str, Tensor]]
    ) -> None:
        """All rows' class layers become one module. A row with fewer classes gets logits of -inf for the others."""
        weight_key = f"{self.class_layer}.weight"
        matrices = [head[weight_key].float() for head in heads.values()]
        biases = [
            head.get(f"{self.class_layer}.bias", torch.zeros(len(x))).float()
            for head, x in zip(heads.values(), matrices, strict=True)
        ]
        tensors = {**next(iter(heads.values())), weight_key: pad_sequence(matrices, batch_first=True)}
        for name, head in self.add_head(route, root, list(heads), tensors).items():
            if weight_key.startswith(f"{name}."):
                layer = head.get_submodule(weight_key.removeprefix(f"{name}.").rpartition(".")[0])
                layer.__class__ = RowwiseLinear  # it is this call's own copy, and keeps its hooks
                bias = pad_sequence(biases, batch_first=True, padding_value=-torch.inf)
                vars(layer)["bias"] = bias.to(cast(Tensor, layer.weight))

    def add_matrices(self, route: AdapterRoute, rows: Sequence[int], vectors: Tensor) -> None:
        dtype = self.layers[0].base_layer.weight.dtype
        is_rounded_now = dtype.is_floating_point and not vectors.requires_grad  # or else at each layer and token
        vectors = vectors.to(self.device, dtype if is_rounded_now else None)  # type: ignore[arg-type]
        for layer, adapter, part in zip(self.layers, self.adapters, vectors.split(self.schema.sizes, 1), strict=True):
            matrices = part.view(-1, adapter.rank, adapter.rank).to(layer.get_device("weight"))
            route.add_term(layer.name, adapter.bases[0], rows, matrices, adapter.scaling)

    def add_head(
        self, route: AdapterRoute, root: nn.Module, rows: Sequence[int], tensors: Mapping[str, Tensor]
    ) -> dict[str, nn.Module]:
        heads = {}
        tensors = {**tensors, **self.identity_tensors}
        for name, wrapper in get_module_wrappers(root).items():
            targets = wrapper.original_module.state_dict(prefix=f"{name}.")
            keys = targets.keys() & tensors.keys()
            if parameters := {key.removeprefix(f"{name}."): _cast_like(tensors[key], targets[key]) for key in keys}:
                heads[name] = copy_with_parameters(wrapper.original_module, parameters)
                route.add_head(name, rows, heads[name])
        set_head_pooling(self.class_layer, heads, self.config)
        return heads


def _cast_like(tensor: Tensor, target: Tensor) -> Tensor:
    return tensor.to(target.dtype) if target.is_meta else tensor.to(target)


def _check_heads(root: nn.Module, tensors: Mapping[str, Tensor]) -> None:
    targets = {
        key: target
        for name, wrapper in get_module_wrappers(root).items()
        for key, target in wrapper.original_module.state_dict(prefix=f"{name}.").items()
    }
    for key, tensor in tensors.items():
        if key not in targets:
            raise ValueError(f"The bank holds {key}, which is not in this model's modules_to_save.")
        free_axes = int(key.rpartition(".")[0] == get_class_layer_name(root))  # each entry has its own classes
        if tensor.shape[free_axes:] != weights.get_full_shape(targets[key])[free_axes:]:
            raise ValueError(f"The bank's {key} has shape {tuple(tensor.shape)}, which does not fit this model.")
