# A LoRA on Wan 2.1 I2V 14B. The model's config turns the first frame on, and each clip supplies its own.
model:
  name: Wan-AI/Wan2.1-I2V-14B-480P-Diffusers
data:
  path: path/to/clips
  frames: 49
  resolution: 480
train:
  steps: 2000
out: runs/wan-image-to-video
