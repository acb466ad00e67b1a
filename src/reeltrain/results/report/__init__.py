"""What a run shows of itself: its page, its plot, and trackers."""
