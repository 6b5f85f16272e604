"""InstructBLIP takes exactly one image in each row, and its visual tokens depend on the instruction."""

import functools
import json
import shutil
import string

import pytest
import tiny
import torch
from support import STEPS, Case, assert_close, assert_refused, cli, load, scores
from tiny import photo
from transformers import AutoProcessor, BertTokenizer

import tokeneng

CONFIG = {"model_type": "instructblip", "image_token_index": 320, "num_query_tokens": 12, "text_config": tiny.TEXT}
CONFIG |= {"vision_config": tiny.VISION | {"image_size": 32, "patch_size": 8}, "tie_word_embeddings": False}
CONFIG |= {"qformer_config": tiny.VISION | {"vocab_size": 64}}
PROMPTS = ["Describe this image.", "Is there a dog here, or only a cat?"]
METHODS = [name for name in tiny.METHODS if name != "paint"]


@pytest.fixture(scope="module")
def blip(tmp_path_factory):
    folder = tmp_path_factory.mktemp("instructblip")
    for name in ("tokenizer.json", "tokenizer_config.json", "generation_config.json"):
        shutil.copy(tiny.TINY_LLAVA / name, folder)
    named = {"processor_class": "InstructBlipProcessor"}
    tokenizer = json.loads((folder / "tokenizer_config.json").read_text())
    tokenizer = {key: value for key, value in tokenizer.items() if "<image>" not in str(value)}
    (folder / "tokenizer_config.json").write_text(json.dumps(tokenizer | named))
    images = tiny.SQUARE | named | {"image_processor_type": "BlipImageProcessor"}
    (folder / "preprocessor_config.json").write_text(json.dumps(images))
    (folder / "processor_config.json").write_text(json.dumps(named | {"num_query_tokens": 12}))
    letters = [prefix + letter for prefix in ("", "##") for letter in string.ascii_lowercase]
    words = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *letters]
    BertTokenizer({word: index for index, word in enumerate(words)}).save_pretrained(folder / "qformer_tokenizer")
    return tiny.write_model("instructblip", dict(CONFIG), folder)


@pytest.fixture(scope="module")
def exported(blip, tmp_path_factory):
    @functools.cache
    def make(method):
        settings = tiny.METHODS.get(method, {"page_threshold": 100})
        return Case(blip, tokeneng.export(blip, method, tmp_path_factory.mktemp("export") / method, settings=settings))

    return make


def encode(processor, *rows):
    images = [photo(row) for row in rows]
    return dict(processor(images=images, text=[PROMPTS[row] for row in rows], padding=True, return_tensors="pt"))


@pytest.mark.parametrize("method", METHODS)
def test_a_batch_equals_the_plain_maths_of_each_row(exported, method):
    case = exported(method)
    batch = case.model.generate(**encode(case.processor, 0, 1), **STEPS)
    for row in (0, 1):
        inputs = encode(case.processor, row)
        sequence = torch.cat([inputs["input_ids"][0], batch.sequences[row, -len(batch.scores) :]])
        plain = case.plain()
        plain.image_inputs = lambda _, inputs=inputs: inputs
        assert_close(scores(batch, row), plain.follow(sequence, [None], [(0, inputs["input_ids"].shape[1])]))


def test_disabled_and_the_chat_template_equal_the_stock_model(exported, blip):
    case = exported("pai")
    inputs = encode(AutoProcessor.from_pretrained(blip), 0)
    content = [{"type": "image", "image": photo(0)}, {"type": "text", "text": PROMPTS[0]}]
    options = {"add_generation_prompt": True, "tokenize": True, "return_dict": True, "return_tensors": "pt"}
    chat = case.processor.apply_chat_template([{"role": "user", "content": content}], **options)
    assert all(torch.equal(chat[name], value) for name, value in inputs.items())
    with case.model.mitigation_disabled():
        assert_close(scores(case.model.generate(**chat, **STEPS)), scores(case.stock.generate(**inputs, **STEPS)))


def test_questions_do_not_share_visual_tokens(exported, photo_file, tmp_path):
    case = exported("pai")
    alone = [tokeneng.run(case.folder, photo_file, p, max_new_tokens=8, dtype="float32").text for p in PROMPTS]
    assert case.model.ask(case.processor, photo(0), PROMPTS, max_new_tokens=8) == alone
    truth = [{"image": photo_file.name, "question": prompt, "answer": "yes"} for prompt in PROMPTS]
    (tmp_path / "truth.json").write_text(json.dumps(truth))
    options = {"images": tmp_path, "truth": tmp_path / "truth.json", "output": tmp_path / "out", "dtype": "float32"}
    tokeneng.eval("custom", [case.folder], **options)
    (stored,) = (tmp_path / "out" / "answers").glob("pai-*")
    for record in map(json.loads, stored.read_text().splitlines()):
        assert [record["answer"]] == case.model.ask(case.processor, photo(0), [record["prompt"]], max_new_tokens=8)


@pytest.mark.parametrize("method", ["seeme", "check"])
def test_verify_and_saving(exported, method, tmp_path):
    case = exported(method)
    assert tokeneng.verify(case.folder)["ok"]
    assert tokeneng.verify(case.folder, dtype="float16")["checks"]["disabled"].endswith("in float16")
    case.processor.save_pretrained(tmp_path)
    case.model.save_pretrained(tmp_path)
    inputs = encode(AutoProcessor.from_pretrained(tmp_path, trust_remote_code=True), 0)
    assert_close(scores(load(tmp_path).generate(**inputs, **STEPS)), scores(case.model.generate(**inputs, **STEPS)))


def test_refusals(exported, blip, photo_file, tmp_path):
    assert_refused(cli("export", "--model", blip, "--method", "paint", "-o", tmp_path / "out"), "learned queries")
    assert_refused(cli("run", exported("pai").folder, "--image", photo_file, photo_file), "one image in each prompt")
    shutil.copytree(blip, tmp_path / "t5")
    tiny.edit_json(tmp_path / "t5" / "config.json", text_config={"model_type": "t5"})
    assert_refused(cli("export", "--model", tmp_path / "t5", "--method", "pai"), "unsupported decoder 't5'")
