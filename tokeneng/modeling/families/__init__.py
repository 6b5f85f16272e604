"""One package per model family: layout.py needs no torch, and model.py holds the model class."""
