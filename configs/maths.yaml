# loraxs train --config configs/maths.yaml
# The paper's maths recipe: 100,000 problems of MetaMathQA in batches of 128. The paper also reports r=64.
model_name_or_path: mistralai/Mistral-7B-v0.1
dataset: meta-math/MetaMathQA
prompt_column: query
completion_column: response
max_train_samples: 100000
output_dir: outputs/maths
r: 128
target_modules: [q_proj, k_proj, v_proj, o_proj, gate_proj, up_proj, down_proj]
optim: adamw_torch
learning_rate: 4.0e-3
lr_scheduler_type: cosine
warmup_steps: 0.02
num_train_epochs: 2
per_device_train_batch_size: 4
gradient_accumulation_steps: 32
