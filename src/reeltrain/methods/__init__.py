"""What a training step does: the methods, the terms of their losses, and their optimizers."""
