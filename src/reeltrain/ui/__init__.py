"""The web page: a thin layer over the commands and their files. It imports no torch."""
