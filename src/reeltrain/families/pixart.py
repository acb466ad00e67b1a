"""What Latte-1 and Open-Sora-Plan both inherit from PixArt: the names of their layers, and so how those are treated."""

from reeltrain.families.scratch import QuickStartFamily


class PixArtFamily(QuickStartFamily):
    modulation_layer = "adaln_single.linear"
    patch_layer = "pos_embed.proj"
    time_layer = "adaln_single.emb.timestep_embedder.linear_1"

    def keeps_fp32(self, name: str) -> bool:
        return any(part in name for part in ("adaln_single.", "scale_shift_table", ".norm1.", ".norm2."))
