"""SmolVLM-256M's real weights, on real photographs."""

import json

import pytest
import torch
from pages import PAGES
from PIL import Image
from support import assert_close, follow

import tokeneng
from tokeneng.cards import catalog
from tokeneng.cards.presets import choose_settings
from tokeneng.checkpoint.config import exported_settings
from tokeneng.inference.answering import open_runner
from tokeneng.modeling.chat import chat_text, encode_chat
from tokeneng.modeling.photos import open_photo
from tokeneng.modeling.settings import Depth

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
    assert measured.count("| this checkpoint") == 3 and "showed no gain" in measured and "unmeasured" not in measured
    assert "| this checkpoint" not in other and "tokeneng tune" in other


@pytest.fixture(scope="module")
def checked(tmp_path_factory):
    """One tile, which keeps the tests short."""
    folder = tokeneng.export("smolvlm-256m", "check", tmp_path_factory.mktemp("real") / "check")
    model, processor = tokeneng.load(folder, dtype="float32", device="cpu")
    processor.image_processor.size = {"longest_edge": 512}
    return model, processor


def answers(model, processor, images, prompts, tokens):
    """A batch's output with the self-check, and the base model's tokens."""
    texts = [chat_text(processor, 1, prompt) for prompt in prompts]
    inputs = processor(
        text=texts, images=[[image] for image in images], padding=True, padding_side="left", return_tensors="pt"
    )
    with torch.no_grad():
        options = {"pictures": model.read_images(**inputs), "attention_mask": inputs["attention_mask"]}
    output = model.generate(inputs["input_ids"], max_new_tokens=tokens, return_dict_in_generate=True, **options)
    with model.mitigation_disabled():
        return output, model.generate(inputs["input_ids"], max_new_tokens=tokens, **options)


def test_the_check_leaves_pages_as_the_base_model_reads_them(checked):
    names = ["list", "menu", "chart", "screenshot", "letter"]
    prompts = ["Describe this image."] * 4 + ["Transcribe the text."]
    output, base = answers(*checked, [PAGES[name] for name in names], prompts, 70)
    assert output.sequences.tolist() == base.tolist()
    assert "banana" in output.reviews[0].text.lower() and "pizza" in output.reviews[-1].text


def test_the_check_acts_on_a_description_and_on_nothing_else(checked):
    prompts = [
        "Write a story about a dog and a bicycle in this place.",
        "What should I bring to this place?",
        "Is there a giraffe in the image?",
        "Describe the image as JSON.",
        "Write Python code that draws this scene.",
        "Décris cette image en français.",
    ]
    model, processor = checked
    image = Image.linear_gradient("L").convert("RGB")
    inputs = encode_chat(processor, [image], "Describe this image.")
    script = processor.tokenizer.encode(" The image is dark at the top. There is a giraffe in it.")
    start = inputs["input_ids"].shape[1]
    dictated = {"max_new_tokens": len(script), "prefix_allowed_tokens_fn": lambda _, ids: [script[len(ids) - start]]}
    output = model.generate(**inputs, **dictated, check=True)
    assert processor.decode(output[0, start:]).strip() == "The image is dark at the top."

    found = model.ask(processor, image, prompts, max_new_tokens=40)
    with model.mitigation_disabled():
        assert found == model.ask(processor, image, prompts, max_new_tokens=40)


@pytest.mark.parametrize("alias", ["smolvlm-256m", "smolvlm-500m", "smolvlm2-500m"])
def test_served_models_ship_calibrated(alias):
    def threshold(model, **settings):
        return choose_settings("paint+check", model, Depth(30, 12), None, settings).threshold

    model = catalog.known_models()[alias]
    assert threshold(model, share=0.1) < threshold(model) < threshold(model, share=0.4) and threshold(model) != 0
    assert threshold(model, threshold=3) == 3 and threshold({}) == 0
    with pytest.raises(ValueError, match="does not hold for another `count_weight`"):
        threshold(model, count_weight=0.123)


def test_a_stored_threshold_keeps_the_judge_that_it_was_found_with(tmp_path):
    plain = {"threshold": -1.8, "count_weight": 0, "margin": 0}
    stored = {"method": "check", "threshold": -1.8, "share": 0.23, "page_threshold": 0.2}
    (tmp_path / "preset.json").write_text(json.dumps({"method": "check", "settings": stored}))
    pair = tokeneng.export("smolvlm-256m", "pai+check", tmp_path / "pair", preset=tmp_path / "preset.json", link=True)
    folder = tokeneng.export("smolvlm-256m", "check", tmp_path / "old", link=True)
    assert exported_settings(folder)["count_weight"] > 0
    config = folder / "config.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | {"mitigation": stored}))
    tokeneng.export("smolvlm-256m", "check", folder, link=True, force=True)
    assert plain.items() <= exported_settings(pair).items() and plain.items() <= exported_settings(folder).items()
