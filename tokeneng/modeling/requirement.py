"""The version check, which a checkpoint runs before any import that an old transformers would fail on."""

import transformers

if tuple(int(part) for part in transformers.__version__.split(".")[:2]) < (5, 2):
    raise ImportError(
        f"This checkpoint needs transformers 5.2.0 or later, and {transformers.__version__} is installed. "
        'Run: pip install --upgrade "transformers>=5.2.0"'
    )
