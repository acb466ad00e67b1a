"""What every rank of a job would do first, done once in the process that they are forked from."""

import gc
from importlib import import_module

from transformers.conversion_mapping import get_checkpoint_conversion_mapping

for name in (
    "reeltrain.cli.app",
    "reeltrain.training.trainer",
    "reeltrain.model.adapters.layer",
    "diffusers.models.transformers.transformer_wan",
    "diffusers.models.autoencoders.autoencoder_kl_wan",
    "transformers.models.umt5.modeling_umt5",
    "transformers.models.auto.tokenization_auto",
    "ftfy",
    "s3fs",
    "torch.distributed.fsdp",
    "torch.distributed.checkpoint",
    "torch.distributed.tensor",
    "transformers.models.t5.modeling_t5",
):
    import_module(name)

get_checkpoint_conversion_mapping("umt5")  # the first from_pretrained compiles a thousand patterns
gc.freeze()  # a collection would copy every page that the forks share
