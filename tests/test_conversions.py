"""Sources that transformers cannot load as they are: pickled weights, LLaVA's original layout, and mPLUG-Owl2."""

import json
import shutil

import numpy as np
import pytest
import torch
from PIL import Image
from safetensors.torch import load_file
from support import assert_close, assert_refused, cli, load, python
from tiny import REFERENCE, TINY_LLAVA, edit_json, photo
from transformers import AutoProcessor, AutoTokenizer

import tokeneng
from tokeneng.modeling.chat import chat_text, encode_chat


def all_weights(folder):
    return {key: value for path in folder.glob("*.safetensors") for key, value in load_file(path).items()}


WEIGHTS = all_weights(TINY_LLAVA)


def save_pickled(folder, weights):
    for path in folder.glob("model*.safetensors*"):
        path.unlink()
    weight_map = {key: f"pytorch_model-0000{index % 2 + 1}-of-00002.bin" for index, key in enumerate(weights)}
    for name in set(weight_map.values()):
        torch.save({key: value for key, value in weights.items() if weight_map[key] == name}, folder / name)
    (folder / "pytorch_model.bin.index.json").write_text(json.dumps({"weight_map": weight_map}))


@pytest.fixture
def original(tmp_path):
    """The reference LLaVA in its authors' layout, with its tower in a CLIP checkpoint of its own."""
    folder, clip, config = (
        tmp_path / "original",
        tmp_path / "clip",
        json.loads((TINY_LLAVA / "config.json").read_text()),
    )
    folder.mkdir(), clip.mkdir()
    (clip / "config.json").write_text(json.dumps({"model_type": "clip", "vision_config": config["vision_config"]}))
    tower = {key.removeprefix("vision_tower."): value for key, value in WEIGHTS.items() if key.startswith("vision")}
    torch.save(tower | {"text_model.weight": torch.ones(1), "logit_scale": torch.ones(())}, clip / "pytorch_model.bin")
    weights = {"model.layers.0.self_attn.rotary_emb.inv_freq": torch.ones(8)}
    for key, value in WEIGHTS.items():
        key = key.replace("multi_modal_projector.linear_1", "model.mm_projector.0").removeprefix("language_model.")
        weights |= (
            {} if "vision" in key else {key.replace("multi_modal_projector.linear_2", "model.mm_projector.2"): value}
        )
    save_pickled(folder, weights)
    options = {"model_type": "llava", "mm_vision_tower": str(clip), "mm_projector_type": "mlp2x_gelu"}
    (folder / "config.json").write_text(json.dumps(config["text_config"] | options | {"image_aspect_ratio": "pad"}))
    for name in ("tokenizer.json", "tokenizer_config.json"):
        shutil.copy(TINY_LLAVA / name, folder)
    return folder


def test_pickled_weights(llava_copy, tmp_path):
    save_pickled(llava_copy, WEIGHTS)
    folder = tokeneng.export(llava_copy, "paint", tmp_path / "out")
    assert_close(all_weights(folder), WEIGHTS, 0)
    assert tokeneng.verify(folder)["ok"] and not list(folder.glob("*.bin*"))


@pytest.mark.parametrize("damage", ["code", "truncated"])
def test_bad_pickles_are_refused(llava_copy, tmp_path, damage):
    save_pickled(llava_copy, WEIGHTS | ({"object": Image.Exif()} if damage == "code" else {}))
    if damage == "truncated":
        (shard := llava_copy / "pytorch_model-00002-of-00002.bin").write_bytes(shard.read_bytes()[:-999])
    assert_refused(
        cli("export", "--model", llava_copy, "--method", "pai", "-o", tmp_path / "out"), "truncated", "unsafe"
    )
    assert list(tmp_path.iterdir()) == [llava_copy]


def test_original_llava(original, tmp_path):
    folder = tokeneng.export(original, "paint", tmp_path / "out")
    assert_close(all_weights(folder), WEIGHTS, 0)
    official, inputs = (load_file(REFERENCE / f"{name}.safetensors") for name in ("paint_pai", "inputs"))
    assert load(folder).generate(**inputs, max_new_tokens=24)[0, -24:].tolist() == official["paint.tokens"].tolist()
    assert tokeneng.verify(folder)["ok"] and str(tmp_path) not in "".join(p.read_text() for p in folder.glob("*.json"))

    processor = AutoProcessor.from_pretrained(folder, trust_remote_code=True)
    text = chat_text(processor, 1, "why?")
    assert text.startswith("A chat between a curious user") and text.endswith(
        "questions. USER: <image>\nwhy? ASSISTANT:"
    )
    square = Image.new("RGB", (80, 80), (122, 116, 104))
    square.paste(photo(0, 80, 40), (0, 20))
    assert_close(*(encode_chat(processor, [image], "why?")["pixel_values"] for image in (photo(0, 80, 40), square)))


def test_original_llava_with_only_a_sentencepiece_model(original, tmp_path):
    import sentencepiece

    for path in original.glob("tokenizer*"):
        path.unlink()
    lines = ["A chat between a curious user and an artificial assistant.", "USER: why is it so? ASSISTANT: it is"] * 9
    options = {"model_type": "bpe", "byte_fallback": True, "normalization_rule_name": "identity", "minloglevel": 2}
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(lines),
        model_prefix=original / "tokenizer",
        vocab_size=330,
        remove_extra_whitespaces=False,
        **options,
    )
    folder = tokeneng.export(original, "paint", tmp_path / "out")
    processor = AutoProcessor.from_pretrained(folder, trust_remote_code=True)
    pieces = sentencepiece.SentencePieceProcessor(model_file=str(original / "tokenizer.model"))
    before, after = map(pieces.encode, chat_text(processor, 1, "why is it?").split("<image>"))
    image = [load(folder).config.image_token_id] * 576
    assert encode_chat(processor, [photo(0)], "why is it?")["input_ids"][0].tolist() == [1, *before, *image, *after]
    assert tokeneng.verify(folder)["ok"]


def test_other_original_llavas_are_refused(original, tmp_path):
    edit_json(original / "config.json", image_aspect_ratio="anyres")
    assert_refused(cli("export", "--model", original, "--method", "pai", "-o", tmp_path / "out"), "anyres", "llava-hf")


@torch.no_grad()
def test_mplug_owl2_matches_the_official_code(make_case):
    model, official = (
        make_case("mplug_owl2", "seeme").model,
        load_file(REFERENCE / "mplug_owl2" / "expected.safetensors"),
    )
    ids, pixels = official["input_ids"], official["pixel_values"]
    ids = torch.cat([ids[:, :8], torch.full((1, 65), model.config.image_token_id), ids[:, 9:]], dim=1)
    assert_close(model.read_images(ids, pixel_values=pixels)[0][0].embeds, official["visual_features"][0], 2e-5)
    with model.mitigation_disabled():
        assert_close(model(ids, pixel_values=pixels).logits[0], official["prefill_logits"], 3e-5)
        output = model.generate(
            ids, pixel_values=pixels, max_new_tokens=16, output_logits=True, return_dict_in_generate=True
        )
    assert output.sequences[0, -16:].tolist() == official["tokens"].tolist()
    assert_close(torch.cat(output.logits), official["logits"])


def test_mplug_owl2_processor(make_case, tmp_path):
    case = make_case("mplug_owl2", "seeme")
    inputs, tokenizer = (
        encode_chat(case.processor, [photo(0, 200, 60)], "why?"),
        AutoTokenizer.from_pretrained(TINY_LLAVA),
    )
    before, after = (tokenizer(text, add_special_tokens=False).input_ids for text in ("USER: ", "why? ASSISTANT:"))
    assert inputs["input_ids"][0].tolist() == [1, *before, *[258] * 65, *after]
    stretched = np.array(photo(0, 200, 60).resize((200, 200)).resize((84, 84))) / 255
    expected = (stretched - [0.48145466, 0.4578275, 0.40821073]) / [0.26862954, 0.26130258, 0.27577711]
    assert_close(inputs["pixel_values"][0].permute(1, 2, 0), torch.tensor(expected).float(), 0.04)
    case.processor.save_pretrained(tmp_path)
    code = "import transformers as t; print(type(t.AutoProcessor.from_pretrained(sys.argv[1], trust_remote_code=True)))"
    assert "MplugOwl2Processor" in python(code, tmp_path, blocked=["tokeneng"])
    assert tokeneng.verify(case.folder)["ok"]
    assert_refused(cli("export", "--model", case.source, "--method", "paint"), "learned queries", "Use pai")
