"""LoRA, DoRA and LoKr: their layers and their files."""
