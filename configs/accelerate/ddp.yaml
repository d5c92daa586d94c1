# accelerate launch --config_file configs/accelerate/ddp.yaml -m peft_loraxs.cli train --config configs/quickstart.yaml
compute_environment: LOCAL_MACHINE
distributed_type: MULTI_GPU
num_processes: 2
