"""An export as an lmms-eval model. Its built-in wrappers would skip the method, or fail to load it."""

import re
from contextlib import nullcontext
from itertools import groupby
from typing import Any

import torch
from accelerate import Accelerator
from lmms_eval.api.model import lmms
from tqdm import tqdm

from ..loading import load
from ..modeling.chat import encode_chat
from ..modeling.photos import open_photo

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
        self.device, self.batch_size = self.model.device, int(batch_size)
        self.mode = nullcontext if mitigation else self.model.mitigation_disabled

    def read(self, request: Any) -> tuple[list[Any], str]:
        context, _, find_visuals, index, task, split = request.args
        visuals = find_visuals(self.task_dict[task][split][index]) or []
        return [open_photo(visual) for visual in visuals], re.sub(r"<image>\n?", "", context)

    def generate_until(self, requests: list[Any]) -> list[str]:
        """Consecutive questions about the same images share one reading of them."""
        answers: list[str] = []
        read = ((*self.read(request), request.args[1]) for request in tqdm(requests, disable=self.rank > 0))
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
        """Each continuation's log-probability under the scores that `generate` would choose from."""
        results = []
        for request in requests:
            (images, prompt), (_, target, _, index, task, split) = self.read(request), request.args
            text = target if isinstance(target, str) else target(self.task_dict[task][split][index])
            tokens = self.processor.tokenizer(str(text), add_special_tokens=False)["input_ids"]
            inputs = {
                name: value.to(self.device) for name, value in encode_chat(self.processor, images, prompt).items()
            }
            results.append(self.follow(inputs, tokens))
        return results

    def follow(self, inputs: dict[str, Any], tokens: list[int]) -> tuple[float, bool]:
        steps: list[torch.Tensor] = []

        def force(_: Any, scores: torch.Tensor) -> torch.Tensor:
            steps.append(scores[0].log_softmax(dim=-1))
            return torch.zeros_like(scores).index_fill(1, scores.new_tensor([tokens[len(steps) - 1]]).long(), 1)

        options = {"max_new_tokens": len(tokens), "eos_token_id": None, "stop_on_repeat": False, "do_sample": False}
        with self.mode():
            self.model.generate(**inputs, logits_processor=[force], **options)
        pairs = list(zip(steps, tokens, strict=True))
        # lmms-eval takes the lowest value as the best, so this is the loss.
        return -sum(float(step[token]) for step, token in pairs), all(
            int(step.argmax()) == token for step, token in pairs
        )

    def generate_until_multi_round(self, requests: list[Any]) -> list[str]:
        raise NotImplementedError("The tokeneng model answers single-turn tasks only. Choose another task.")
