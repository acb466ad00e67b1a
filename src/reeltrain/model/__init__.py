"""Network code that the families share."""
