"""From the launch scripts and configs of other trainers to recipes."""
