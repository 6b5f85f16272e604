"""SmolVLM2: SmolVLM's layers and tiles, under a model type of their own."""

from ...layout import Layout
from ..idefics3.layout import LAYOUT as IDEFICS3

LAYOUT = Layout(
    "SmolVLM",
    IDEFICS3.plan_images,
    IDEFICS3.processor_defaults,
    towers={"smolvlm_vision": 12},
    # SmolVLM's processor gives the same inputs for images. SmolVLM2's own needs torchvision and num2words, for video.
    processor_swaps={
        "SmolVLMProcessor": "Idefics3Processor",
        "SmolVLMImageProcessor": "Idefics3ImageProcessor",
        "SmolVLMImageProcessorFast": "Idefics3ImageProcessor",
    },
    ran_on_real_weights=True,
)
