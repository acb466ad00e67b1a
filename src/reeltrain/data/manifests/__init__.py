"""The layouts that datasets come in, read into records."""
