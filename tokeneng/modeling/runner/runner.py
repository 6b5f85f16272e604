"""From images and a prompt to text."""

import json
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import numpy as np

from ..chat import check_context, check_decoding, encode_chat, set_longest_edge
from ..decoding import read_generation_config
from ..features.guard import stop_reason
from ..features.spelling import Spelling
from ..layout import deal_images
from ..photos import open_photo
from .rules import Rules, check_rules
from .sessions import BoundDecoder, check_files, open_session

CACHE_ROOM = 128  # The cache grows by this many slots at a time, because the method's attention reads unused ones too.


def run_graph(session: Any, feeds: Mapping[str, Any]) -> dict[str, Any]:
    return dict(zip((item.name for item in session.get_outputs()), session.run(None, feeds), strict=True))


def load_processor(folder: Path) -> Any:
    """Without the export's own config class, which needs torch, and without the warning that its absence brings."""
    from transformers import AutoProcessor, logging

    level = logging.get_verbosity()
    logging.set_verbosity_error()
    try:
        return AutoProcessor.from_pretrained(folder, trust_remote_code=False)
    finally:
        logging.set_verbosity(level)


def choose_token(scores: Any, temperature: float, top_p: float, generator: Any) -> int:
    if not temperature:
        return int(scores.argmax())
    order = np.argsort(-scores)
    mass = np.exp((scores[order].astype(np.float64) - scores.max()) / temperature).cumsum()
    mass = mass[: mass.searchsorted(top_p * mass[-1]) + 1]
    return int(order[mass.searchsorted(generator.random() * mass[-1])])


class BaseRunner:
    plan_images: Any  # The family's function, as described in `Layout`.

    def __init__(
        self, folder: str | Path, device: str = "cpu", threads: int | None = None, longest_edge: int | None = None
    ) -> None:
        folder, text = Path(folder), Path(folder, "onnx_config.json").read_bytes()
        self.facts, self.device = json.loads(text), device
        self.config = json.loads(text, object_hook=lambda values: SimpleNamespace(**values)).model
        check_files(folder, self.facts)
        self.generation = read_generation_config(folder)
        check_rules(self.generation)
        self.dtype = np.float16 if self.facts["precision"] == "float16" else np.float32
        self.graphs = {"embed_tokens": open_session(folder / "embed_tokens.onnx", device, 1)}
        if device != "cpu" and self.dtype != np.float16:
            raise ValueError("On CUDA, attention needs float16 graphs. Export again with --dtype float16.")
        for name in ("vision_encoder", "decoder"):
            self.graphs[name] = open_session(folder / f"{name}.onnx", device, threads)
        # These have their inputs on the host already. Guidance, like embedding, is over before a second thread wakes.
        self.graphs["prepare_image"] = open_session(folder / "prepare_image.onnx", "cpu", threads)
        if self.facts["guided"]:
            self.graphs["guidance"] = open_session(folder / "guidance.onnx", "cpu", 1)
        self.processor = load_processor(folder)
        set_longest_edge(self.processor, longest_edge)

    def encode(self, images: Sequence[Any], prompt: str) -> dict[str, Any]:
        return encode_chat(self.processor, [open_photo(image) for image in images], prompt, "np")

    def read_images(self, inputs: Mapping[str, Any]) -> list[dict[str, Any]]:
        """Each image's visual tokens, with what the method derives from them."""
        rows, pixels, pictures = inputs["input_ids"].tolist(), inputs.get("pixel_values"), []
        plans = [] if pixels is None else self.plan_images(self.config, rows, inputs)
        for plan in deal_images(plans, rows, self.config.image_token_id)[0]:
            crops = np.reshape(pixels, (-1, 1, *np.shape(pixels)[-3:]))[plan.crops].astype(np.float32)  # type: ignore[arg-type]
            outputs = [run_graph(self.graphs["vision_encoder"], {"pixel_values": crop}) for crop in crops]
            feeds = {name: np.concatenate([output[name] for output in outputs]) for name in outputs[0]}
            pictures.append(
                run_graph(self.graphs["prepare_image"], feeds | {"cells": np.array(plan.patches, np.int64)})
            )
        return pictures

    def text_feeds(self, ids: Any, positions: Any) -> dict[str, Any]:
        embeds = run_graph(self.graphs["embed_tokens"], {"input_ids": np.array(ids, np.int64)})["inputs_embeds"]
        return {
            "inputs_embeds": embeds,
            "position_ids": np.array(positions, np.int64),
            "token_images": np.full(embeds.shape[1], -1, np.int64),
            "pool": np.zeros((0, embeds.shape[2]), np.float32),
            **dict.fromkeys(("quotas", "pool_origins"), np.zeros(0, np.int64)),
        }

    def prompt_feeds(self, ids: Any, pictures: list[dict[str, Any]], gains: Any) -> dict[str, Any]:
        """The decoder's inputs for a prompt. Fills in its `gains`."""
        feeds, columns = self.text_feeds([ids], [range(len(ids))]), np.flatnonzero(ids == self.config.image_token_id)
        for number, picture in enumerate(pictures):
            own, columns = np.split(columns, [len(picture["embeds"])])
            feeds["inputs_embeds"][0, own], feeds["token_images"][own] = picture["embeds"], number
            gains[0, own] = picture.get("gains", 0)
            if "quota" in picture:
                feeds["quotas"] = np.append(feeds["quotas"], picture["quota"])
            if "pool" in picture:
                feeds["pool"] = np.concatenate([feeds["pool"], picture["pool"]])
                feeds["pool_origins"] = np.append(feeds["pool_origins"], own[picture["pool_origins"]])
        return feeds | {"gains": gains, "generated": np.array(False)}

    def scores(
        self, inputs: Mapping[str, Any], answer: Sequence[int], limit: int, rules: Rules | None = None
    ) -> Iterator[Any]:
        """The scores for up to `limit` tokens. The caller adds each chosen token to `answer` before the next step."""
        ids, longest = inputs["input_ids"][0], self.facts["longest_sequence"]
        check_context(self.facts["model"]["text_config"], len(ids))
        if longest and len(ids) + limit > longest:
            raise ValueError(
                f"The graphs take {longest} tokens at most, this model's window. Ask for fewer new tokens."
            )
        pictures = self.read_images(inputs)
        prompts = [(ids, pictures)]
        if pictures and self.facts["guided"]:
            prompts.append((ids[ids != self.config.image_token_id], []))
        added = sum(min(len(p["pool"]), self.facts["mitigation"]["select"]) for p in pictures if "pool" in p)
        room = min(limit, CACHE_ROOM)
        slots = {"slots": len(ids) + room, "pruned_slots": len(ids) + added + room}
        decoder = BoundDecoder(self.graphs["decoder"], len(prompts), slots, self.dtype, self.device)
        gains = np.zeros((len(prompts), slots["slots"]), np.float32)
        logits = np.concatenate(
            [decoder(slice(i, i + 1), self.prompt_feeds(*one, gains[i : i + 1])) for i, one in enumerate(prompts)]
        )
        for step in range(limit):
            if step:
                if step % room == 0:
                    decoder.grow(room)
                    gains = np.pad(gains, [(0, 0), (0, room)])
                feeds = self.text_feeds([[answer[step - 1]]] * len(prompts), decoder.lengths["lengths"][:, None])
                logits = decoder(slice(0, len(prompts)), feeds | {"gains": gains, "generated": np.array(True)})
            yield self.guide(logits, answer[:step], rules)

    def guide(self, logits: Any, answer: Sequence[int], rules: Rules | None) -> Any:
        """Where the rules forbid every token that guidance finds plausible, the rules win."""
        choices = run_graph(self.graphs["guidance"], {"logits": logits}).values() if len(logits) > 1 else [logits]
        for choice in choices:
            scores = rules.apply(choice[0], answer) if rules else choice[0]
            if scores.max() > -np.inf:
                break
        return scores

    def tokens(
        self,
        images: Sequence[Any],
        prompt: str,
        max_new_tokens: int = 256,
        temperature: float = 0.0,
        top_p: float = 1.0,
        seed: int | None = None,
        stop_on_repeat: bool = True,
    ) -> Iterator[tuple[int, str | None]]:
        """Each new token. With the last comes why the answer ends: "end", "loop_guard" or "max_new_tokens"."""
        check_decoding(max_new_tokens, temperature, top_p)
        guarded = images and stop_on_repeat and self.facts["mitigation"].get("stop_on_repeat")
        spelling = Spelling(self.processor.tokenizer)
        inputs = self.encode(images, prompt)
        rules = Rules(self.generation, inputs["input_ids"][0].tolist(), max_new_tokens)
        generator = np.random.default_rng(seed)
        answer: list[int] = []
        for scores in self.scores(inputs, answer, max_new_tokens, rules):
            answer.append(choose_token(scores, temperature, top_p, generator))
            at_limit = "max_new_tokens" if len(answer) == max_new_tokens else None
            reason = stop_reason(answer, spelling.decode if guarded else None, rules.listed("eos_token_id"))
            reason = reason or ("end" if rules.says_stop(answer, spelling) else at_limit)
            yield answer[-1], reason
            if reason:
                return

    def stream(self, images: Sequence[Any], prompt: str, **options: Any) -> Iterator[str]:
        """The answer, piece by piece. `options` are those of `tokens`."""
        answer, shown = [], ""
        for token, reason in self.tokens(images, prompt, **options):
            answer.append(token)
            text = self.processor.decode(answer, skip_special_tokens=True).strip()
            piece = self.processor.tokenizer.convert_ids_to_tokens(token) or ""
            if reason or not (text.endswith("\ufffd") or piece.startswith("<0x")):  # Or a character may be incomplete.
                yield text[len(shown) :]
                shown = text

    def generate(self, images: Sequence[Any], prompt: str, **options: Any) -> str:
        return "".join(self.stream(images, prompt, **options))
