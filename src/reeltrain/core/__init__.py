"""What every other package builds on: the types that plug-ins implement, errors, keyed randomness and files."""
