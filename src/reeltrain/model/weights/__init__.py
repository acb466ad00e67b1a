"""Finding, reading and writing the files of pretrained models."""
