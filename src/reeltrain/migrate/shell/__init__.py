"""Reading the commands of a shell script without running anything."""
