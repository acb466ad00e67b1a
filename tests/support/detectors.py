"""Small random detectors in the hub's layout."""

import torch


def save_dino(folder, seed=0):
    from transformers import Dinov2Config, Dinov2Model

    torch.manual_seed(seed)
    config = Dinov2Config(hidden_size=32, num_hidden_layers=1, num_attention_heads=2, patch_size=4, image_size=32)
    model = Dinov2Model(config)
    with torch.no_grad():  # or the class token, which starts at random, would drown what it sees
        model.embeddings.cls_token.zero_()
        model.embeddings.position_embeddings.zero_()
    model.save_pretrained(folder)
    return folder


def save_vjepa(folder, *, pooler=True):
    from transformers import VJEPA2Config, VJEPA2ForVideoClassification, VJEPA2Model

    torch.manual_seed(0)
    sizes = {"hidden_size": 24, "num_hidden_layers": 1, "num_attention_heads": 2, "crop_size": 32}
    predictor = {"pred_hidden_size": 12, "pred_num_hidden_layers": 1, "pred_num_attention_heads": 2}
    config = VJEPA2Config(**sizes, **predictor, num_pooler_layers=1, initializer_range=0.2)
    (VJEPA2ForVideoClassification if pooler else VJEPA2Model)(config).save_pretrained(folder)
    return folder
