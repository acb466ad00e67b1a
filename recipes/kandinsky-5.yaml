# A LoRA on Kandinsky 5 Lite, from a folder of captioned clips.
model:
  name: kandinskylab/Kandinsky-5.0-T2V-Lite-sft-5s-Diffusers
data:
  path: path/to/clips
lora:
  rank: 32
optimizer:
  lr: 1.0e-4
train:
  steps: 2000
out: runs/kandinsky-5
