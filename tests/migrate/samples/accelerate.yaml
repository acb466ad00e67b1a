compute_environment: LOCAL_MACHINE
distributed_type: DEEPSPEED
deepspeed_config:
  deepspeed_config_file: zero2.json
  zero3_init_flag: false
num_machines: 1
num_processes: 2
