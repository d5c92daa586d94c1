import copy
import pickle

import pytest
import torch
from peft import get_peft_model

from peft_loraxs import AdapterVector, get_adapter_vector, set_adapter_vector

from ..bank.test_bank import build_trained_classifier
from ..helpers import build_adapted, build_base, build_config, compute_error, compute_output

COPIES = {
    "clone": torch.clone,
    "detach": lambda x: x.detach(),
    "half": lambda x: x.half(),
    "to": lambda x: x.to("cpu", torch.float64),
    "deepcopy": copy.deepcopy,
    "pickle": lambda x: pickle.loads(pickle.dumps(x)),
}


@pytest.mark.parametrize("operation", COPIES)
def test_a_copy_keeps_its_head_and_scale(operation, tmp_path):
    source, target = build_trained_classifier(list("vwxyz")), build_adapted("roberta", lora_alpha=16)
    torch.save(COPIES[operation](get_adapter_vector(source)), tmp_path / "vector.pt")
    vector = torch.load(tmp_path / "vector.pt", weights_only=True)
    assert isinstance(vector, AdapterVector)
    set_adapter_vector(target, vector)
    assert compute_error(compute_output(target), compute_output(source)) < 1e-2


def test_arithmetic_keeps_the_basis_and_the_scale_and_drops_the_head():
    vector = get_adapter_vector(build_trained_classifier(["no", "yes"]))
    for result in (vector + vector, 2 * vector, torch.stack([vector, 3 * vector]).mean(0)):
        assert (result.head, result.origin["scalings"]) == (None, vector.origin["scalings"])
        torch.testing.assert_close(result.tolist(), [2 * x for x in vector.tolist()])
    others = {"scales": build_adapted(lora_alpha=16), "basis": get_peft_model(build_base(seed=1), build_config())}
    for message, other in others.items():
        with pytest.raises(ValueError, match=message):
            get_adapter_vector(build_adapted()) + get_adapter_vector(other)
