"""Helpers that several test files share."""

import functools
import os
import subprocess
import sys
from itertools import islice

import numpy as np
import torch
from click.testing import CliRunner
from plain import Plain
from tiny import image_mark, photo
from transformers import AutoModelForImageTextToText, AutoProcessor

from tokeneng.cli import main

STEPS = {"max_new_tokens": 5, "eos_token_id": None, "output_scores": True, "return_dict_in_generate": True}
ONE = ("what is it?", [photo(0)])
ROWS = [ONE, ("no image here", []), ("compare these two now", [photo(1, 30, 90), photo(2, 100, 36)])]


def load(folder, **options):
    return AutoModelForImageTextToText.from_pretrained(
        folder, trust_remote_code=True, **{"dtype": torch.float32} | options
    )


def assert_close(actual, expected, tolerance=1e-4):
    torch.testing.assert_close(actual, expected, atol=tolerance, rtol=0)


def scores(output, row=0):
    return torch.stack(output.scores)[:, row]


def with_ids(inputs, ids, model):
    """A processor's outputs, for a longer sequence with the same images."""
    visual = (ids == model.config.image_token_id).long()
    kinds = {name: visual for name in inputs if name.endswith("token_type_ids")}
    return inputs | kinds | {"input_ids": ids, "attention_mask": torch.ones_like(ids)}


def cache_of(output):
    return output["cache" if "cache" in output else "past_key_values"]


def follow(runner, inputs, answer, limit=None):
    """The ONNX runner's scores along a given answer, which may be shorter than the `limit` of new tokens."""
    arrays = {name: value.numpy() for name, value in inputs.items()}
    steps = runner.scores(arrays, answer.tolist(), limit or len(answer))
    return torch.from_numpy(np.stack(list(islice(steps, len(answer)) if limit else steps)))


def cli(*arguments):
    return CliRunner().invoke(main, [str(argument) for argument in arguments], catch_exceptions=False)


def assert_refused(result, *words):
    assert result.exit_code in (1, 2)
    assert all(word in result.output for word in words), result.output
    assert len(result.output) < 600


def python(code, *arguments, blocked=(), cwd=None, **environment):
    """Run code in a fresh process that cannot import the `blocked` packages, and return what it prints."""
    code = f"import gc, sys; gc.disable(); sys.modules.update(dict.fromkeys({list(blocked)}))\n{code}"
    command = [sys.executable, "-c", code, *map(str, arguments)]
    options = {"env": os.environ | environment, "cwd": cwd, "stdin": subprocess.DEVNULL}
    result = subprocess.run(command, capture_output=True, text=True, **options)
    assert result.returncode == 0, result.stderr
    return result.stdout


class Case:
    """A tiny export in float32, beside its stock model and the plain version of its method."""

    def __init__(self, source, folder):
        self.source, self.folder, self.model = source, folder, load(folder)
        self.processor = AutoProcessor.from_pretrained(folder, trust_remote_code=True)
        self.settings = self.model.config.mitigation
        self.family = self.model.base_model_type
        self.method = self.settings["method"]

    @functools.cached_property
    def stock(self):
        if self.model.base_model_type == "mplug_owl2":  # No stock class exists; test_conversions.py pins this one.
            model = load(self.folder)
            with model.mitigation_disabled():
                method = model.current_method()
            model.current_method = lambda: method
            return model
        return load(self.source, attn_implementation="eager")

    def plain(self, **settings):
        return Plain(self.stock, self.processor, self.method, self.settings | settings)

    def encode(self, *rows, **options):
        mark = image_mark(self.processor, self.family)
        texts = [f"USER: {mark * len(images)}\n{text} ASSISTANT:" for text, images in rows]
        images = [images for _, images in rows] if any(images for _, images in rows) else None
        return dict(self.processor(text=texts, images=images, padding=True, return_tensors="pt", **options))

    def generate(self, *rows, model=None, **options):
        return (model or self.model).generate(**self.encode(*rows or [ONE]), **STEPS | options)

    def expected(self, sequence, row=ONE, **settings):
        """The plain version's scores along a sequence that starts with the row's prompt."""
        return self.plain(**settings).follow(sequence, row[1], [(0, self.encode(row)["input_ids"].shape[1])])
