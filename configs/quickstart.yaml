# loraxs train --config configs/quickstart.yaml
# Turns a restaurant booking message into one line. The data is invented, and generated from templates.
model_name_or_path: HuggingFaceTB/SmolLM2-135M
dataset: configs/data/bookings_train.jsonl
eval_dataset: configs/data/bookings_validation.jsonl
output_dir: outputs/quickstart
r: 32
num_train_epochs: 2
per_device_train_batch_size: 2
