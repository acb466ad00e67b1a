"""What a model is told besides the noisy clip."""
