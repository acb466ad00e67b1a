#!/usr/bin/env bash
set -euo pipefail
ROOT=${ROOT:-models}
FRAMES=9

accelerate launch \
    --config_file accelerate.yaml \
    opensora/train/train_t2v_diffusers.py \
    --model OpenSoraT2V-ROPE-L/122 --use_rope \
    --pretrained "$ROOT/9x32/diffusion_pytorch_model.safetensors" \
    --ae CausalVAEModel_D4_4x8x8 --ae_path "$ROOT/vae" \
    --text_encoder_name "$ROOT/mt5" --model_max_length 8 \
    --dataset t2v --data data.txt \
    --num_frames $FRAMES --train_fps 16 --max_height 32 --max_width 48 \
    --train_batch_size=1 --gradient_accumulation_steps=1 --max_train_steps=2 \
    --learning_rate=2e-5 --lr_scheduler="cosine" --lr_warmup_steps=1 \
    --snr_gamma 5.0 --use_ema --gradient_checkpointing \
    --output_dir="runs/${FRAMES}x32"
