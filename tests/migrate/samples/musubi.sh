#!/bin/bash
MODELS=models
python src/musubi_tuner/wan_cache_latents.py --dataset_config musubi-data.toml --vae $MODELS/wan_vae.safetensors --batch_size 2
python src/musubi_tuner/wan_cache_text_encoder_outputs.py --dataset_config musubi-data.toml --t5 $MODELS/umt5.pth --skip_existing
accelerate launch --num_processes 1 --mixed_precision no src/musubi_tuner/wan_train_network.py \
  --task t2v-A14B --dit $MODELS/t2v_low_noise.safetensors --dit_high_noise $MODELS/t2v_high_noise.safetensors \
  --dataset_config musubi-data.toml --sdpa --blocks_to_swap 10 --gradient_checkpointing \
  --network_module networks.lora_wan --network_dim 2 \
  --optimizer_type adamw --learning_rate 3e-4 --optimizer_args weight_decay=0.1 "betas=(0.9, 0.95)" \
  --timestep_sampling shift --discrete_flow_shift 3 --max_train_steps 1 \
  --sample_prompts musubi-prompts.txt --sample_every_n_epochs 2 \
  --output_dir loras --output_name kite
