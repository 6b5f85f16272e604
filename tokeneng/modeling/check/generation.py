"""The self-check: ask the model about each thing that its answer names, and cut what it denies."""

from collections.abc import Callable, Mapping
from functools import partial
from pathlib import Path
from typing import Any

import torch
from transformers import ProcessorMixin
from transformers.utils import cached_file

from ..cache import Request
from ..features.guarded import GuardedGeneration
from ..generation import Turn
from .drafts import CheckedStream, Drafts, Watcher
from .judging import JUDGE_SETTINGS, Judge
from .notes import Notes, reviewer_factory
from .review import Reviewer
from .settings import followed_by_check
from .template import ChatFormat
from .things import WORD_LIST, read_word_list
from .witness import Witness


def forget_answer(request: Request) -> None:
    """Return the cache to the end of its newest prompt."""
    count = request.sequences["main"].slots.get_seq_length() - request.prompt_end
    for layer in request.cache_layers():
        layer.forget(count)
    request.answering = False


class CheckedGeneration(GuardedGeneration):
    extend_settings = staticmethod(followed_by_check)
    chat: ChatFormat
    word_list: str
    kinds: dict[str, str]

    def load_text_files(self, checkpoint: str | Path, hub_options: Mapping[str, Any]) -> None:
        super().load_text_files(checkpoint, hub_options)
        spelling = self.loaded_spelling()
        template = ProcessorMixin.get_processor_dict(checkpoint, **hub_options)[0].get("chat_template")
        spelling.tokenizer.chat_template = template or spelling.tokenizer.chat_template
        self.chat = ChatFormat(spelling, self.config.image_token_id, self.image_marks, self.template_mark)
        self.word_list = Path(cached_file(checkpoint, WORD_LIST, **hub_options)).read_text(encoding="utf-8-sig")
        self.kinds = read_word_list(self.word_list)

    def save_text_files(self, folder: Path) -> None:
        self.loaded_spelling()
        super().save_text_files(folder)
        (folder / WORD_LIST).write_text(self.word_list, encoding="utf-8")

    def reviewers_for(self, turn: Turn, row: int, forced: bool) -> Callable[[], Reviewer] | None:
        """The reviewers of one prompt's answers share what the model read."""
        settings = {name: getattr(self.current_method().settings, name) for name in JUDGE_SETTINGS}
        judge = partial(Judge, Witness(self, self.chat, turn, row), **settings)
        return reviewer_factory(self.chat, self.kinds, turn.prompt[row].tolist(), judge, forced)

    def take_turn(self, turn: Turn, **options: Any) -> Any:
        """`check` decides for this call whether the answers are descriptions. A returned dict gains `reviews`."""
        if not self.current_method().settings.checks:
            return super().take_turn(turn, **options)
        check = options.pop("check", None)
        spelling = self.loaded_spelling()
        rows = range(len(turn.prompt))
        factories = [None if check is False else self.reviewers_for(turn, row, bool(check)) for row in rows]
        drafts = Drafts(turn, spelling, Notes(spelling), factories)
        if any(factories):
            turn.watchers.append(Watcher(turn, drafts.notes, self.chat.full_stops))
            if options.get("streamer") is not None:
                options["streamer"] = CheckedStream(options["streamer"], drafts)
        if not hasattr(self.method_class.settings_class, "stop_on_repeat"):  # The guard is the self-check's own.
            turn.may_stop = drafts.is_description

        output = super().take_turn(turn, **options)
        untrimmed = output if torch.is_tensor(output) else output.sequences
        sequences, reviews = drafts.rewrite(untrimmed)
        if sequences is not untrimmed:
            forget_answer(turn.request)
        if torch.is_tensor(output):
            return sequences
        output.sequences = sequences
        output.untrimmed_sequences = untrimmed
        output.reviews = reviews
        return output
