"""A stock processor without its video half, which needs torchvision and whose inputs no method follows."""

from typing import Any


class ImagesOnly:
    _auto_class = "AutoProcessor"

    @classmethod
    def get_attributes(cls) -> list[str]:
        return ["image_processor", "tokenizer"]

    def __call__(self, images: Any = None, text: Any = None, videos: Any = None, **kwargs: Any) -> Any:
        if videos:
            raise ValueError("The mitigation cannot follow video. Pass its frames as images.")
        return super().__call__(images=images, text=text, **kwargs)  # type: ignore[misc]
