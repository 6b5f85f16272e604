"""A request for a chat completion, and its limits."""

import base64
import io
import re
from typing import Annotated, Any, Literal

from PIL import Image
from pydantic import AliasChoices, BaseModel, ConfigDict, Field, ValidationError, field_validator, model_validator

BODY_BYTES = 32 * 2**20
CHARACTERS = 500_000
IMAGES = 8
PIXELS = 64_000_000  # In all of a request's images.
FORMATS = ("JPEG", "PNG", "WEBP", "GIF", "BMP")
SHORT_ANSWER = 16  # In tokens.


def image_bytes(url: str) -> bytes:
    if not (match := re.match(r"data:[^,]{,100};base64,", url, re.IGNORECASE)):
        raise ValueError("This server fetches no URL and reads no path. Send each image as a base64 data URL.")
    try:
        return base64.b64decode(url[match.end() :])
    except ValueError:
        raise ValueError("An image's data URL is not valid base64. Encode it again.") from None


def open_image(content: bytes) -> Image.Image:
    """Only its header is read."""
    try:
        return Image.open(io.BytesIO(content), formats=FORMATS)
    except Image.DecompressionBombError:
        raise ValueError(f"An image has over {PIXELS:,} pixels. Scale it down.") from None
    except OSError:
        raise ValueError(f"An image cannot be read. Send one of: {', '.join(FORMATS)}.") from None


class Text(BaseModel):
    type: Literal["text"]
    text: str


class Address(BaseModel):
    url: str


class Photo(BaseModel):
    type: Literal["image_url"]
    image_url: Address


class Message(BaseModel):
    role: Literal["system", "developer", "user", "assistant"]
    content: list[Annotated[Text | Photo, Field(discriminator="type")]] = Field(min_length=1, max_length=100)

    @field_validator("content", mode="before")
    @classmethod
    def as_parts(cls, content: Any) -> Any:
        return [{"type": "text", "text": content}] if isinstance(content, str) else content

    def as_turn(self) -> dict[str, Any]:
        parts = [part.model_dump() if isinstance(part, Text) else {"type": "image"} for part in self.content]
        return {"role": "system" if self.role == "developer" else self.role, "content": parts}


class StreamOptions(BaseModel):
    include_usage: bool = False


class ChatRequest(BaseModel):
    """Any other field would change the answer, and is refused."""

    model_config = ConfigDict(extra="forbid", allow_inf_nan=False)

    model: str | None = None
    messages: list[Message] = Field(min_length=1, max_length=1000)
    max_tokens: int | None = Field(None, ge=1, validation_alias=AliasChoices("max_completion_tokens", "max_tokens"))
    temperature: float = Field(0, ge=0, le=2)
    top_p: float = Field(1, gt=0, le=1)
    seed: int | None = Field(None, ge=-(2**63), lt=2**63)
    stop: list[Annotated[str, Field(min_length=1, max_length=200)]] = Field([], max_length=16)
    stream: bool = False
    stream_options: StreamOptions = StreamOptions()
    logprobs: bool = False
    top_logprobs: int = Field(0, ge=0, le=20)
    continue_final_message: bool = False
    check: bool | None = None
    # Clients send these without asking for anything.
    n: Literal[1] = 1
    frequency_penalty: float = Field(0, ge=0, le=0)
    presence_penalty: float = Field(0, ge=0, le=0)
    add_generation_prompt: bool = True
    metadata: Any = None
    store: bool = False
    user: str = ""

    @model_validator(mode="before")
    @classmethod
    def tidy(cls, body: Any) -> Any:
        if not isinstance(body, dict):
            return body
        given = {name: value for name, value in body.items() if value not in (None, [], {})}
        if "max_completion_tokens" in given:
            given.pop("max_tokens", None)
        return given | {"stop": [given["stop"]]} if isinstance(given.get("stop"), str) else given

    @property
    def batch_kind(self) -> tuple[bool | None, bool]:
        """Requests of one kind share a batch. A short answer should not wait for captions to be checked."""
        return self.check, self.max_tokens is not None and self.max_tokens <= SHORT_ANSWER

    def take_images(self) -> list[bytes]:
        """The images' files. Their URLs are cleared, so that a waiting request holds each once."""
        parts = [part for message in self.messages for part in message.content]
        if sum(len(part.text) for part in parts if isinstance(part, Text)) > CHARACTERS:
            raise ValueError(f"The messages have over {CHARACTERS:,} characters. Shorten them.")
        addresses = [part.image_url for part in parts if isinstance(part, Photo)]
        if len(addresses) > IMAGES:
            raise ValueError(f"A request takes {IMAGES} images at most, not {len(addresses)}.")
        files = [image_bytes(address.url) for address in addresses]
        if sum(image.width * image.height for image in map(open_image, files)) > PIXELS:
            raise ValueError(f"The images have over {PIXELS:,} pixels. Scale them down.")
        for address in addresses:
            address.url = ""
        return files


def parse_request(body: bytes) -> tuple[ChatRequest, list[bytes]]:
    try:
        asked = ChatRequest.model_validate_json(body)
    except ValidationError as error:
        fault = error.errors()[0]
        said = "This server cannot follow it. Leave it out" if fault["type"] == "extra_forbidden" else fault["msg"]
        raise ValueError(f"{'.'.join(map(str, fault['loc'])) or 'The body'}: {said}."[:300]) from None
    if not (asked.add_generation_prompt or asked.continue_final_message):
        raise ValueError("With add_generation_prompt false, set continue_final_message.")
    return asked, asked.take_images()
