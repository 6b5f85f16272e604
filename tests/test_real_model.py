"""SmolVLM-256M's real weights, on real photographs."""

import pytest
import torch
from support import assert_close, follow

import tokeneng
from tokeneng.answering import open_runner
from tokeneng.modeling.chat import encode_chat
from tokeneng.modeling.photos import open_photo

CAPTION = {"max_new_tokens": 32, "output_scores": True, "return_dict_in_generate": True}


def prompts(data, processor):
    """One photograph in a single tile, and a strip of another in three."""
    first, second = map(open_photo, sorted((data / "coco" / "dev" / "images").iterdir())[3:5])
    for image, edge in ((first, 512), (second.crop((0, 0, second.width, second.width // 2)), 1024)):
        processor.image_processor.size = {"longest_edge": edge}
        yield encode_chat(processor, [image], "Describe this image in detail.")


@pytest.mark.parametrize("method", ["paint", "seeme"])
def test_onnx_float32_equals_pytorch(data, tmp_path, method):
    folder = tokeneng.export("smolvlm-256m", method, tmp_path / "out", format="onnx", preset="paper")
    (model, processor), runner = tokeneng.load(folder, dtype="float32", device="cpu"), open_runner(folder)
    for inputs in prompts(data, processor):
        output = model.generate(**inputs, **CAPTION)
        answer = output.sequences[0, inputs["input_ids"].shape[1] :]
        found = follow(runner, inputs, answer)
        assert found.argmax(-1).tolist() == answer.tolist()
        assert_close(found, torch.cat(output.scores), 1e-3)


@pytest.mark.parametrize("method", ["paint", "seeme"])
def test_onnx_int8_stays_close(data, tmp_path, method):
    settings = {"gamma": 1} if method == "paint" else {}  # Guidance's cut would make the divergence infinite.
    folder = tokeneng.export(
        "smolvlm-256m", method, tmp_path / "out", format="onnx", quantize="int8", settings=settings
    )
    (model, processor), runner, steps = tokeneng.load(folder, dtype="float32", device="cpu"), open_runner(folder), []
    for inputs in prompts(data, processor):
        output = model.generate(**inputs, **CAPTION)
        found = follow(runner, inputs, output.sequences[0, inputs["input_ids"].shape[1] :]).log_softmax(-1)
        steps.append(torch.nn.functional.kl_div(found, torch.cat(output.scores).softmax(-1), reduction="none").sum(-1))
    print(f"{method}: mean KL divergence {torch.cat(steps).mean():.4f}")
    assert torch.cat(steps).mean() <= 0.01


def test_cards_show_figures_only_for_the_measured_settings(tmp_path):
    def card(name, **options):
        return (tokeneng.export("smolvlm-256m", "seeme", tmp_path / name, **options) / "README.md").read_text()

    measured, other = card("default"), card("other", settings={"layer": 20})
    assert measured.count("| this checkpoint") == 2 and "unmeasured" not in measured
    assert "| this checkpoint" not in other and "tokeneng tune" in other
