# loraxs train --config configs/commonsense.yaml --dataset commonsense_170k.json
# The paper's commonsense recipe, in batches of 64. The data file comes from the LLM-Adapters project.
model_name_or_path: meta-llama/Llama-2-7b-hf
dataset: commonsense_170k.json
prompt_column: instruction
completion_column: output
output_dir: outputs/commonsense
r: 32
lora_alpha: 64
target_modules: [q_proj, k_proj, v_proj, o_proj, gate_proj, up_proj, down_proj]
optim: adamw_torch
learning_rate: 2.0e-3
num_train_epochs: 3
per_device_train_batch_size: 16
gradient_accumulation_steps: 4
max_length: 256
