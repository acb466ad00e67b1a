# A LoRA on HunyuanVideo 1.5 at 480p, from a folder of captioned clips. For image to video, name the 480p_i2v model.
model:
  name: hunyuanvideo-community/HunyuanVideo-1.5-Diffusers-480p_t2v
data:
  path: path/to/clips
  frames: 61
lora:
  rank: 32
optimizer:
  lr: 1.0e-4
train:
  steps: 2000
out: runs/hunyuan-video-1.5
