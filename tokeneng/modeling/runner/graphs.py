"""An export's graphs: from the processor's outputs to the decoder's inputs."""

import json
from collections.abc import Mapping, Sequence
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import numpy as np

from ..chat import set_longest_edge
from ..decoding import read_generation_config
from ..layout import Plan, deal_images
from .rules import check_rules
from .sessions import BoundDecoder, check_files, open_session

Arrays = dict[str, Any]


def run_graph(session: Any, feeds: Mapping[str, Any]) -> Arrays:
    own = {item.name: feeds[item.name] for item in session.get_inputs()}
    return dict(zip((item.name for item in session.get_outputs()), session.run(None, own), strict=True))


class Graphs:
    """For a family whose crops have one size, and whose positions have one axis."""

    plan_images: Any  # The family's function, as described in `Layout`.

    def __init__(
        self, folder: str | Path, device: str = "cpu", threads: int | None = None, longest_edge: int | None = None
    ) -> None:
        self.folder = folder = Path(folder)
        self.device = device
        text = (folder / "onnx_config.json").read_bytes()
        self.facts = json.loads(text)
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
        self.processor = self.load_processor()
        set_longest_edge(self.processor, longest_edge)

    def processor_class(self) -> Any:
        """transformers is imported late, so that the command line can first keep it from importing torch."""
        from transformers import AutoProcessor

        return AutoProcessor

    def load_processor(self) -> Any:
        """Without the export's own config class, which needs torch, and without the warning that its absence brings."""
        from transformers import logging

        level = logging.get_verbosity()
        logging.set_verbosity_error()
        try:
            return self.processor_class().from_pretrained(self.folder, trust_remote_code=False)
        finally:
            logging.set_verbosity(level)

    def encode_image(self, pixels: Any, plan: Plan) -> Arrays:
        """The vision encoder's outputs for all of an image's crops."""
        crops = pixels.reshape(-1, 1, *pixels.shape[-3:])[plan.crops]
        outputs = [run_graph(self.graphs["vision_encoder"], {"pixel_values": crop}) for crop in crops]
        return {name: np.concatenate([output[name] for output in outputs]) for name in outputs[0]}

    def read_images(self, inputs: Mapping[str, Any]) -> list[Arrays]:
        """Each image's visual tokens, with what the method derives from them."""
        rows = inputs["input_ids"].tolist()
        plans = [] if inputs.get("pixel_values") is None else self.plan_images(self.config, rows, inputs)
        pictures = []
        for plan in deal_images(plans, rows, self.config.image_token_id)[0]:
            feeds = self.encode_image(np.asarray(inputs["pixel_values"], np.float32), plan)
            feeds["cells"] = np.array(plan.patches, np.int64)
            pictures.append(run_graph(self.graphs["prepare_image"], feeds) | {"shape": plan.shape})
        return pictures

    def position_ids(self, ids: Any, pictures: Sequence[Arrays], starts: Any) -> Any:
        """For rows of token ids, each from its own start."""
        return np.arange(ids.shape[1]) + np.reshape(starts, (-1, 1))

    def feeds(self, rows: Any, starts: Any, pictures: Sequence[Arrays] = ()) -> Arrays:
        """The decoder's inputs for some tokens, with the method off."""
        ids = np.array(rows, np.int64)
        embeds = run_graph(self.graphs["embed_tokens"], {"input_ids": ids})["inputs_embeds"]
        if pictures:
            embeds[ids == self.config.image_token_id] = np.concatenate([picture["embeds"] for picture in pictures])
        return {
            "inputs_embeds": embeds,
            "position_ids": self.position_ids(ids, pictures, starts).astype(np.int64),
            "token_images": np.full(ids.shape[1], -1, np.int64),
            "pool": np.zeros((0, embeds.shape[2]), np.float32),
            "generated": np.array(False),
            **dict.fromkeys(("quotas", "pool_origins"), np.zeros(0, np.int64)),
        }

    def prompt_feeds(self, ids: Any, pictures: Sequence[Arrays], gains: Any) -> Arrays:
        """The decoder's inputs for a prompt, with the method. Fills in its `gains`."""
        feeds = self.feeds([ids], 0, pictures)
        columns = np.flatnonzero(ids == self.config.image_token_id)
        for number, picture in enumerate(pictures):
            own, columns = np.split(columns, [len(picture["embeds"])])
            feeds["token_images"][own] = number
            gains[0, own] = picture.get("gains", 0)
            if "quota" in picture:
                feeds["quotas"] = np.append(feeds["quotas"], picture["quota"])
            if "pool" in picture:
                feeds["pool"] = np.concatenate([feeds["pool"], picture["pool"]])
                feeds["pool_origins"] = np.append(feeds["pool_origins"], own[picture["pool_origins"]])
        return feeds | {"gains": gains}

    def open_decoder(self, rows: int, slots: int, pooled: int = 0) -> BoundDecoder:
        sizes = {"slots": slots, "pruned_slots": slots + pooled}
        return BoundDecoder(self.graphs["decoder"], rows, sizes, self.dtype, self.device)
