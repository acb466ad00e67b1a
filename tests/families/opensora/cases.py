from tests.families.case import Case
from tests.families.opensora.small import save_text_encoder, save_transformer, save_udit, save_vae


def save_checkpoint(folder):
    checkpoint = folder / "checkpoint-10"
    save_transformer(checkpoint / "model", in_channels=4, caption_channels=16, sample_size=[4, 4], sample_size_t=3)
    return [
        f"model.name={checkpoint}",
        f"model.vae={save_vae(folder / 'vae')}",
        f"model.text_encoder={save_text_encoder(folder / 'mt5')}",
    ]


def save_small_udit(folder):
    save_udit(folder / "udit", patch_size=4, sample_size=[24, 24], sample_size_t=3)
    return [f"model.name={folder / 'udit'}", "model.vae=pixels", "model.text_encoder=words", "data.frames=3"]


CASES = [Case("opensora", save_checkpoint, brief=True), Case("udit", save_small_udit, brief=True)]
