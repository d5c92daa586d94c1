# accelerate launch --config_file configs/accelerate/zero3.yaml -m peft_loraxs.cli train --config configs/quickstart.yaml
compute_environment: LOCAL_MACHINE
distributed_type: DEEPSPEED
num_processes: 2
deepspeed_config:
  zero_stage: 3
  zero3_init_flag: true
  zero3_save_16bit_model: true
  offload_optimizer_device: none
  offload_param_device: none
