"""The types that the layers share, and that plug-ins implement."""
