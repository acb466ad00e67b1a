"""`reeltrain doctor`: proving on small random models that this machine trains correctly."""
