"""What a run gives: the trained model, its exports and its report."""
