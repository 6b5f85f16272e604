"""What an export is on disk: its manifest, config and weight files, and what may not be in them."""
