"""The version check, which a checkpoint runs before any import that an old transformers would fail on."""

import transformers

major, minor, *_ = transformers.__version__.split(".")
if (int(major), int(minor)) < (5, 2):
    raise ImportError(
        f"This checkpoint needs transformers 5.2.0 or later, and {transformers.__version__} is installed. "
        'Run: pip install --upgrade "transformers>=5.2.0"'
    )
