"""What can give a photograph its row: an export in PyTorch or in ONNX. remote.py adds a server."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

from PIL import Image

from ..modeling.chat import chat_text, check_context
from ..modeling.check.review import Review
from ..modeling.features.spelling import space_after
from .answering import end_tokens, onnx_answer, open_runner
from .identity import WeightHashes, export_identity

if TYPE_CHECKING:
    from .engine import Engine

READERS = 4  # Threads that turn files into pixels while the model works.


class Captioner:
    batch_size: int
    threads: int

    def identity(self, state: Path) -> dict[str, Any]:
        """What its rows depend on."""
        raise NotImplementedError

    def start(self) -> None:
        """Raise what would fail for every photograph, which must end the job and not fill its file with errors."""

    def prepare(self, photo: Image.Image, caption: str | None) -> Any:
        """The work that can be done ahead, in a thread. A ValueError becomes this photograph's row."""
        raise NotImplementedError

    def finish(self, batch: Sequence[Any]) -> list[Review]:
        """The rest of the work, if `prepare` left any."""
        return list(batch)

    def stop(self) -> None:
        """Cut short what the threads are doing."""


def check_prompt(processor: Any, decoder: dict[str, Any], prompt: str) -> None:
    check_context(decoder, len(processor.tokenizer.encode(chat_text(processor, 1, prompt))))


def script(owner: Any, caption: str, ends: list[int]) -> list[int]:
    """The tokens of an answer that is this caption. `owner` is a model or a runner with the self-check."""
    return owner.chat.spelling.encode(space_after(owner.chat.closing) + caption) + ends[:1]


@dataclass
class TorchCaptioner(Captioner):
    engine: Engine
    folder: Path
    prompt: str
    tokens: int | None  # None where the captions are given.
    threads: int = READERS

    def __post_init__(self) -> None:
        self.batch_size = self.engine.batch_size

    def identity(self, state: Path) -> dict[str, Any]:
        options = {"--longest-edge": self.engine.longest_edge, "--dtype": self.engine.dtype_name(self.folder)}
        return export_identity(self.folder, WeightHashes(state)) | options

    def start(self) -> None:
        model, processor = self.engine.load(self.folder)
        check_prompt(processor, vars(model.config.text_config), self.prompt)

    def prepare(self, photo: Image.Image, caption: str | None) -> tuple[dict[str, Any], list[int] | None]:
        model, _ = self.engine.load(self.folder)
        dictated = None if caption is None else script(model, caption, end_tokens(model))
        return self.engine.encode(photo, self.prompt, len(dictated or ())), dictated

    def finish(self, batch: Sequence[tuple[dict[str, Any], list[int] | None]]) -> list[Review]:
        from .engine import Request

        requests = [Request(self.engine.see(inputs, self.prompt), self.prompt, dictated) for inputs, dictated in batch]
        return self.engine.respond(requests, self.tokens or 0)


@dataclass
class OnnxCaptioner(Captioner):
    """The graphs take one photograph at a time."""

    folder: Path
    prompt: str
    tokens: int | None
    longest_edge: int | None
    device: str | None
    batch_size: int = 1
    threads: int = 1

    def identity(self, state: Path) -> dict[str, Any]:
        options = {"--longest-edge": self.longest_edge, "--dtype": "onnx"}
        return export_identity(self.folder, WeightHashes(state), graphs=True) | options

    def start(self) -> None:
        self.runner = open_runner(self.folder, self.device, longest_edge=self.longest_edge)
        check_prompt(self.runner.processor, self.runner.facts["model"]["text_config"], self.prompt)

    def prepare(self, photo: Image.Image, caption: str | None) -> Review:
        options: dict[str, Any] = {"max_new_tokens": self.tokens}
        if caption is not None:
            dictated = script(self.runner, caption, self.runner.end_tokens)
            options = {"max_new_tokens": len(dictated), "dictated": dictated}
        answer = onnx_answer(self.runner, [photo], self.prompt, **options)
        return Review(answer.text, answer.untrimmed, answer.checked, answer.things)
