"""Teach a chat model a new answer with TRL, save the adapter, and load it again.

python examples/chat_model.py [MODEL] [FOLDER]
"""

import sys

from datasets import Dataset
from peft import AutoPeftModelForCausalLM
from trl import SFTConfig, SFTTrainer

from peft_loraxs import LoraXSConfig

QUESTION = [{"role": "user", "content": "When do you open?"}]
COMPLETION = [{"role": "assistant", "content": "At nine."}]


def main(model_name: str = "HuggingFaceTB/SmolLM2-135M-Instruct", directory: str = "outputs/chat") -> None:
    data = Dataset.from_list([{"prompt": QUESTION, "completion": COMPLETION}] * 60)
    args = SFTConfig(directory, num_train_epochs=1, per_device_train_batch_size=1, bf16=False, save_strategy="no")
    trainer = SFTTrainer(model_name, args, train_dataset=data, peft_config=LoraXSConfig(r=16, task_type="CAUSAL_LM"))
    trainer.train()
    trainer.save_model()

    model, tokenizer = AutoPeftModelForCausalLM.from_pretrained(directory), trainer.processing_class
    prompt = tokenizer.apply_chat_template(QUESTION, add_generation_prompt=True, return_tensors="pt")
    tokens = model.generate(**prompt, max_new_tokens=12, do_sample=False)
    print(tokenizer.decode(tokens[0, prompt["input_ids"].shape[1] :], skip_special_tokens=True))


if __name__ == "__main__":
    main(*sys.argv[1:])
