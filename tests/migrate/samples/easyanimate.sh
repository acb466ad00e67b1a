export MODEL="models/small-InP"
export DATA="clips/"

accelerate launch --num_processes 2 scripts/train_lora.py \
  --pretrained_model_name_or_path=$MODEL --tokenizer_max_length 12 \
  --config_path "config/v5.1.yaml" \
  --train_data_dir=$DATA --train_data_meta=metadata.json \
  --image_sample_size=32 --video_sample_size=32 --video_sample_stride=1 --video_sample_n_frames=9 \
  --enable_bucket --low_vram --train_mode="inpaint" --loss_type="flow" \
  --rank 4 --network_alpha 2 \
  --train_batch_size=1 --num_train_epochs=2 --seed=42 \
  --max_grad_norm=0.05 --adam_epsilon=1e-10 \
  --output_dir="runs/café"
