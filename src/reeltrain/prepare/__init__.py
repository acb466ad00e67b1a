"""From raw footage to a dataset: shots, crops, scores and captions."""
