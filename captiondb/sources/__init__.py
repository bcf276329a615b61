"""Input formats, one file each, and their detection."""
