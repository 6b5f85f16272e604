"""An export as an lmms-eval model. Its built-in wrappers would skip the method, or fail to load it."""

import re
from contextlib import nullcontext
from itertools import groupby
from typing import Any

from accelerate import Accelerator
from lmms_eval.api.model import lmms

from ..inference.loading import load
from ..modeling.photos import open_photo
from ..plumbing.progress import Progress

AUTO_BATCH = 8
GENERATION_OPTIONS = ("max_new_tokens", "num_beams", "repetition_penalty")


class Tokeneng(lmms):
    """`--model_args pretrained=DIR`, with `mitigation=False` for the base model, and the options of `tokeneng.load`."""

    def __init__(
        self,
        pretrained: str,
        mitigation: bool = True,
        batch_size: int | str = 1,
        max_batch_size: Any = None,
        **loading: Any,
    ) -> None:
        super().__init__()
        self.accelerator = Accelerator()
        self._rank, self._world_size = self.accelerator.process_index, self.accelerator.num_processes
        if self._world_size > 1:
            loading["device"] = str(self.accelerator.device)
        self.model, self.processor = load(str(pretrained), **loading)
        self.device = self.model.device
        is_auto = str(batch_size).startswith("auto")
        self.batch_size = min(AUTO_BATCH, int(max_batch_size or AUTO_BATCH)) if is_auto else int(batch_size)
        self.mode = nullcontext if mitigation else self.model.mitigation_disabled

    def read(self, request: Any) -> tuple[list[Any], str]:
        context, _, find_visuals, index, task, split = request.args
        visuals = find_visuals(self.task_dict[task][split][index]) or []
        return [open_photo(visual) for visual in visuals], re.sub(r"<image>\n?", "", context)

    def generate_until(self, requests: list[Any]) -> list[str]:
        """Consecutive questions about the same images share one reading of them."""
        answers: list[str] = []
        read = (
            (*self.read(request), request.args[1])
            for request in Progress(requests, desc="Answering", disable=self.rank > 0)
        )
        for (images, given), group in groupby(read, key=lambda one: (one[0], one[2])):
            prompts, stops = [prompt for _, prompt, _ in group], given.get("until") or []
            options = {"max_new_tokens": 256, "do_sample": False} | {
                k: given[k] for k in GENERATION_OPTIONS if k in given
            }
            if given.get("temperature") and given.get("do_sample", True):
                options |= {"do_sample": True, "temperature": given["temperature"], "top_p": given.get("top_p") or 1.0}
            # lmms-eval fills in a blank line as every task's stop, which would cut captions at their first paragraph.
            stops = [
                stop for stop in ([stops] if isinstance(stops, str) else stops) if stop.strip("\n") or stop == "\n"
            ]
            for start in range(0, len(prompts), self.batch_size):
                with self.mode():
                    texts = self.model.ask(self.processor, images, prompts[start : start + self.batch_size], **options)
                answers += [min([text, *(text.split(stop)[0] for stop in stops)], key=len) for text in texts]
        return answers

    def loglikelihood(self, requests: list[Any]) -> list[tuple[float, bool]]:
        raise NotImplementedError("The tokeneng model answers generation tasks only. Choose another task.")

    def generate_until_multi_round(self, requests: list[Any]) -> list[str]:
        raise NotImplementedError("The tokeneng model answers single-turn tasks only. Choose another task.")
