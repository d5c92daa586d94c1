# loraxs train --config configs/glue.yaml
# The paper's model, layers and rank for GLUE, which give 24,576 values in R. It is not the paper's whole recipe: the
# optimizer, the rates, the pooling and the length are ours, and dropout is off. The paper starts MRPC, RTE and STS-B
# from an MNLI adapter and gives them 50 epochs. For another task, pass --dataset_config cola, for example.
# To start from the adapter of another task, add: --adapter DIRECTORY --reset_head true
model_name_or_path: FacebookAI/roberta-large
dataset: nyu-mll/glue
eval_dataset: nyu-mll/glue
dataset_config: sst2
output_dir: outputs/glue
r: 16
lora_alpha: 16
target_modules: [query, value, attention.output.dense, output.dense]
pooling: mean # RoBERTa's first token was never trained as a summary, so a classifier on it starts near chance
# For the authors' settings, add: --pooling model --optim adamw_torch --learning_rate 1e-3 --head_learning_rate 1e-3
#   --weight_decay 0.01 --warmup_steps 0.06 --base_dropout true --num_train_epochs 10
# They tune both rates for each task, from 1e-4 to 1e-3 and from 5e-4 to 5e-3.
num_train_epochs: 5
per_device_train_batch_size: 32
max_length: 128
