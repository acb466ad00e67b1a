# A LoRA on EasyAnimate V5.1's inpainting model, which also starts from or ends on an image.
model:
  name: alibaba-pai/EasyAnimateV5.1-7b-zh-InP-diffusers
data:
  path: path/to/clips
  frames: 49
  resolution: 512
cache:
  latents: false # a new mask at every visit
train:
  steps: 2000
out: runs/easyanimate-inpaint
