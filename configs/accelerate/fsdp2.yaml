# accelerate launch --config_file configs/accelerate/fsdp2.yaml -m peft_loraxs.cli train --config configs/quickstart.yaml
compute_environment: LOCAL_MACHINE
distributed_type: FSDP
num_processes: 2
fsdp_config:
  fsdp_version: 2
  fsdp_auto_wrap_policy: TRANSFORMER_BASED_WRAP
  fsdp_reshard_after_forward: true
  fsdp_state_dict_type: FULL_STATE_DICT  # the only kind from which Trainer writes an adapter file
  fsdp_cpu_ram_efficient_loading: true
