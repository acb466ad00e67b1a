from tests.families.case import Case
from tests.families.opensora.small import save_text_encoder, save_transformer, save_vae


def save_checkpoint(folder):
    checkpoint = folder / "checkpoint-10"
    save_transformer(checkpoint / "model", in_channels=4, caption_channels=16, sample_size=[4, 4], sample_size_t=3)
    return [
        f"model.name={checkpoint}",
        f"model.vae={save_vae(folder / 'vae')}",
        f"model.text_encoder={save_text_encoder(folder / 'mt5')}",
    ]


CASES = [Case("opensora", save_checkpoint)]
