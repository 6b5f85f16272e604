"""The code that ships inside checkpoints: a shared core, methods/ and families/."""
