"""The self-check: ask the model about each thing that it named, and cut what it denies."""
