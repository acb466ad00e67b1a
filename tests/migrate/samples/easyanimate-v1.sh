export MODEL="models/PixArt-small"

accelerate launch scripts/train_t2v_lora.py \
  --pretrained_model_name_or_path=$MODEL --transformer_path="$MODEL/motion.safetensors" \
  --config_path "motion_v1.yaml" \
  --train_data_dir=clips/ --train_data_meta=metadata.json \
  --sample_size=32 --sample_stride=1 --sample_n_frames=4 \
  --rank 4 --network_alpha 2 --snr_loss \
  --train_batch_size=1 --max_train_steps=1 \
  --output_dir="runs/v1"
