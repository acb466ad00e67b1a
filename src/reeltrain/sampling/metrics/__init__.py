"""FVD, KVD and the search for copies of training clips."""
