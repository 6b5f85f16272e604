"""Lets the tests use SmolVLM's processor on transformers 5.17.0, where even the stock model's demands torchvision.

That release guesses a module's needs from its text, and the Pillow version mentions torchvision in a docstring.
"""

import transformers

if transformers.__version__ == "5.17.0":
    from transformers.models import idefics3
    from transformers.models.idefics3.image_processing_pil_idefics3 import Idefics3ImageProcessorPil

    idefics3.Idefics3ImageProcessorPil = Idefics3ImageProcessorPil
