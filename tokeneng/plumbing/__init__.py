"""Files, progress and scratch folders. Nothing here knows of models."""
