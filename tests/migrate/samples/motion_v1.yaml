transformer_additional_kwargs:
  basic_block_type: "motionmodule"
  patch_3d: false
  motion_module_type: "VanillaGrid"
  motion_module_kwargs:
    num_attention_heads: 4
    num_transformer_block: 1
    temporal_position_encoding: true
    block_size: 2

vae_kwargs:
  enable_magvit: false
