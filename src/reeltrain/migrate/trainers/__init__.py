"""For each original trainer, its flags and what they become."""
