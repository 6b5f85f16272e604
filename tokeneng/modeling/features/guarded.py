"""A model that reads its own answers: it keeps the checkpoint's tokenizer, and stops where an answer loops."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from transformers import AutoTokenizer

from ..generation import Generation, Turn
from .guard import is_looping
from .spelling import Spelling

HUB_OPTIONS = ("cache_dir", "force_download", "local_files_only", "proxies", "revision", "subfolder", "token")


@dataclass(eq=False)
class LoopGuard:
    """Stops a row or beam that has an image when its answer repeats a sentence."""

    turn: Turn
    spelling: Spelling

    def stops(self, row: int, answer: list[int]) -> bool:
        if not (is_looping(answer, self.spelling.decode) and self.turn.has_image()[row]):
            return False
        if self.spelling.opens_reasoning(self.turn.prompt[row].tolist()):
            return False
        return self.turn.may_stop is None or self.turn.may_stop(row, answer)

    def __call__(self, input_ids: Tensor, *_: Any, **__: Any) -> Tensor:
        stopped = map(self.stops, self.turn.prompt_rows(len(input_ids)), self.turn.answers(input_ids))
        return torch.tensor(list(stopped), device=input_ids.device)


class GuardedGeneration(Generation):
    spelling: Spelling | None = None

    @classmethod
    def from_pretrained(cls, pretrained_model_name_or_path: Any, *args: Any, **kwargs: Any) -> Any:
        loaded = super().from_pretrained(pretrained_model_name_or_path, *args, **kwargs)
        model = loaded[0] if isinstance(loaded, tuple) else loaded
        if pretrained_model_name_or_path is not None and model.reads_answers():
            model.load_text_files(model.name_or_path, {name: kwargs[name] for name in HUB_OPTIONS if name in kwargs})
        return loaded

    def reads_answers(self) -> bool:
        return self.settings_class.checks or self.config.mitigation.get("stop_on_repeat", True)

    def load_text_files(self, checkpoint: str | Path, hub_options: Mapping[str, Any]) -> None:
        damaged = f"The tokenizer of '{checkpoint}' is missing or damaged. Download or export the checkpoint again."
        try:
            tokenizer = AutoTokenizer.from_pretrained(
                checkpoint, config=self.config, trust_remote_code=False, **hub_options
            )
        except (OSError, ValueError) as error:
            raise ValueError(damaged) from error
        if tokenizer.vocab_size < 256:  # Without its vocabulary's file, it loads as almost empty.
            raise ValueError(damaged)
        self.spelling = Spelling(tokenizer)

    def loaded_spelling(self) -> Spelling:
        """Where loading did not read the files, they are found where the config came from."""
        if self.spelling is None:
            self.load_text_files(self.config.name_or_path, {"revision": getattr(self.config, "_commit_hash", None)})
        assert self.spelling
        return self.spelling

    def save_text_files(self, folder: Path) -> None:
        if self.reads_answers() and not (folder / "tokenizer_config.json").exists():  # The owner's own stays.
            self.loaded_spelling().tokenizer.save_pretrained(folder)

    def save_pretrained(self, save_directory: Any, is_main_process: bool = True, *args: Any, **kwargs: Any) -> None:
        super().save_pretrained(save_directory, is_main_process, *args, **kwargs)
        if is_main_process and Path(save_directory, "config.json").exists():
            self.save_text_files(Path(save_directory))

    def _upload_modified_files(self, working_dir: Any, *args: Any, **kwargs: Any) -> Any:
        """`save_pretrained(push_to_hub=True)` comes here before it returns."""
        self.save_text_files(Path(working_dir))
        return super()._upload_modified_files(working_dir, *args, **kwargs)

    def take_turn(self, turn: Turn, **options: Any) -> Any:
        """`stop_on_repeat` switches the guard for this call, for every kind of answer."""
        if (wanted := options.pop("stop_on_repeat", None)) is None:
            wanted = getattr(self.current_method().settings, "stop_on_repeat", False)
        else:
            turn.may_stop = None
        if wanted:
            turn.criteria.append(LoopGuard(turn, self.loaded_spelling()))
        return super().take_turn(turn, **options)
