"""Train on a 4-bit base and serve on bf16, and the reverse: how much does an R-only file lose against stored bases?

python scripts/benchmarks/quantized_transfer.py --data DIR  # the e2e directory of CONTRIBUTING.md
"""

import argparse
import tempfile
from pathlib import Path

import peft
import transformers
from measuring import report_result
from runs import Workload, evaluate_model, train_model

from peft_loraxs import LoraXSConfig, create_optimizer

FORMS = {
    "bf16": {},
    "NF4": {"quantization_config": transformers.BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4")},
}


def main(arguments: argparse.Namespace, directory: str) -> None:
    workload = Workload.from_directory(arguments.data, arguments.model, tuning_count=0)
    workload.dtype = arguments.dtype
    rows = workload.validation[: arguments.held_out]
    for trained_on, served_on in (("NF4", "bf16"), ("bf16", "NF4")):
        config = LoraXSConfig(r=arguments.r, task_type=workload.task_type)
        model = peft.get_peft_model(workload.load_base_model(**FORMS[trained_on]), config)
        train_model(model, workload, create_optimizer(model), arguments.steps, batch_size=4, seed=0)
        losses = {}
        for name in ("R only", "stored bases"):
            config.save_basis = name == "stored bases"
            model.save_pretrained(directory)
            served = peft.PeftModel.from_pretrained(workload.load_base_model(**FORMS[served_on]), directory)
            losses[name] = evaluate_model(served, rows)["loss"]
        with served.disable_adapter():
            losses["no adapter"] = evaluate_model(served, rows)["loss"]
        retained = (losses["no adapter"] - losses["R only"]) / (losses["no adapter"] - losses["stored bases"])
        report_result(
            arguments.results, trained_on=trained_on, served_on=served_on, losses=losses, share_of_gain_kept=retained
        )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--data", type=Path, required=True)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M")
    parser.add_argument("--dtype", default="bfloat16", help="to compute in; float32 is faster on a CPU without bf16")
    parser.add_argument("--r", type=int, default=16)
    parser.add_argument("--steps", type=int, default=40)
    parser.add_argument("--held_out", type=int, default=48)
    parser.add_argument("--results", type=Path)
    with tempfile.TemporaryDirectory() as scratch:
        main(parser.parse_args(), scratch)
