"""One package per method: settings.py needs no torch, and maths.py holds the method itself."""
