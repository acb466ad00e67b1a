"""A run's report page, loss plot and experiment trackers."""
