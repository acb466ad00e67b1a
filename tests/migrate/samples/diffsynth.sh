accelerate launch examples/wanvideo/model_training/train.py \
  --dataset_base_path clips --dataset_metadata_path metadata.csv \
  --height 32 --width 48 --num_frames 9 \
  --local_model_path models \
  --model_id_with_origin_paths "Wan:diffusion_pytorch_model*.safetensors,Wan:models_t5_umt5-xxl-enc-bf16.pth,Wan:Wan2.1_VAE.pth" \
  --lora_base_model dit --lora_target_modules "q,v,ffn.0" --lora_rank 4 \
  --remove_prefix_in_ckpt "pipe.dit." \
  --output_path ./runs/wan
