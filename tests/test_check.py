"""The self-check in tiny checkpoints, which are made to write set texts."""

import contextlib
import copy
import gc
import json
import shutil
import statistics
import weakref
from functools import partial
from pathlib import Path

import pytest
import torch
from PIL import Image
from support import assert_close, assert_refused, cache_of, cli, load, python, with_ids
from tiny import FAMILIES, METHODS, photo
from transformers import TextStreamer

import tokeneng
from tokeneng.cards import catalog
from tokeneng.evaluation.benchmarks.chair import PROMPT
from tokeneng.modeling.chat import chat_text, encode_chat
from tokeneng.modeling.features.spelling import Spelling

NAMES = ["dog", "cat", "bus", "apple"]
QUESTIONS = [f"Is there {one} in the image? Answer yes or no." for one in ("a dog", "a cat", "a bus", "an apple")]
TEXT = "It is day. A dog is here. A cat is here. A bus is here. An apple is here."
DESCRIBE = "Describe this image."
IMAGE = [photo(0)]


def dictation(case, texts, start):
    """A logits processor that makes each prompt's rows write its text, and then end."""
    scripts = [Spelling(case.processor.tokenizer).encode(f" {text}") + [2] for text in texts]

    def dictate(input_ids, scores):
        step, copies = input_ids.shape[1] - start, len(input_ids) // len(scripts)
        tokens = input_ids.new_tensor([script[min(step, len(script) - 1)] for script in scripts])
        return torch.full_like(scores, -1e4).scatter(1, tokens.repeat_interleave(copies)[:, None], 0)

    return dictate


def write(case, *rows, texts=None, inputs=None, **options):
    rows = rows or [(DESCRIBE, IMAGE)]
    inputs = inputs or case.encode(*rows)
    start = inputs["input_ids"].shape[1]
    options |= {"logits_processor": [dictation(case, texts or [TEXT] * len(rows), start)], "eos_token_id": 2}
    output = case.model.generate(**inputs, max_new_tokens=120, return_dict_in_generate=True, **options)
    decoded = case.processor.batch_decode(output.sequences[:, start:], skip_special_tokens=True)
    return [text.strip() for text in decoded], output


@contextlib.contextmanager
def threshold(case, value):
    case.model.config.mitigation = {"threshold": value}
    try:
        yield
    finally:
        case.model.config.mitigation = {"threshold": 0.0}


def stock_answers(case, inputs, questions=QUESTIONS, replies=("Yes", "yes", "No", "no"), denying=2):
    """The stock model, asked one question at a time. `inputs` gives a prompt's, and the last replies deny."""
    tokenizer, odds = case.processor.tokenizer, []
    words = [tokenizer.encode(f"a {word}", add_special_tokens=False) for word in replies]
    own = len(tokenizer.encode("a", add_special_tokens=False))
    shared = next(index for index, tokens in enumerate(zip(*words, strict=False)) if len(set(tokens)) > 1)
    for question in questions:
        logits = logits_after(case.stock, inputs(question), words[0][own:shared])[-1]
        sides = words[:-denying], words[-denying:]
        yes, no = (logits[list({word[shared] for word in side})].logsumexp(0) for side in sides)
        odds.append(yes - no)
    return torch.stack(odds)


@torch.no_grad()
def logits_after(model, inputs, tokens):
    ids = torch.cat([inputs["input_ids"], torch.tensor([tokens], dtype=torch.long)], dim=1)
    return model(**with_ids(inputs, ids, model)).logits[0, -len(tokens) - 1 :]


def glimpse_odds(case, image):
    """(glimpses, things): the whole image, and then each of SmolVLM's tiles as an image of its own."""
    if not hasattr(case.processor, "global_image_tag"):
        return stock_answers(case, lambda prompt: encode_chat(case.processor, [image], prompt))[None]

    def alone(tile, prompt):
        text = chat_text(case.processor, 1, prompt)
        ids = case.processor(text=[text], images=[[image]], do_image_splitting=False, return_tensors="pt")["input_ids"]
        return {"input_ids": ids, "pixel_values": tile[None, None]}

    *tiles, overview = encode_chat(case.processor, [image], "")["pixel_values"][0]
    return torch.stack(
        [stock_answers(case, partial(alone, tile)) - int(tile is not overview) for tile in (overview, *tiles)]
    )


def certainties(case, logits):
    """The best log-probability where each of TEXT's things begins, from the logits for its tokens."""
    spelling = Spelling(case.processor.tokenizer)
    tokens, best = spelling.encode(f" {TEXT}"), logits.log_softmax(-1).amax(-1)
    ends = [len(spelling.decode(tokens[: count + 1])) for count in range(len(tokens))]
    return best[[next(n for n, end in enumerate(ends) if end > f" {TEXT}".index(name)) for name in NAMES]]


def stock_odds(case, images, prompt=DESCRIBE):
    """With every glimpse asked, and no other method."""
    tokens = Spelling(case.processor.tokenizer).encode(f" {TEXT}")
    logits = logits_after(case.stock, encode_chat(case.processor, images, prompt), tokens)
    return torch.cat([glimpse_odds(case, image) for image in images]).amax(0) + certainties(case, logits)


def odds_of(review):
    return torch.tensor([thing.odds for thing in review.things])


def without(names):
    return " ".join(one for one in TEXT.replace(". ", ".|").split("|") if not any(f" {n} " in one for n in names))


def split_at_median(odds):
    """A threshold that denies two of the things, and the text that it leaves."""
    middle = statistics.median(odds.tolist())
    return middle, without([name for name, value in zip(NAMES, odds, strict=True) if value < middle])


PAIRS = [(family, "check") for family in FAMILIES] + [("llava", f"{method}+check") for method in METHODS]
PAIRS += [("idefics3", "seeme+check"), ("mplug_owl2", "seeme+check"), ("llava-mistral-window", "fastv+check")]


@pytest.fixture
def case(make_case):
    return make_case("llava", "check")


@pytest.mark.parametrize("pair", PAIRS, ids=" ".join)
def test_it_cuts_what_the_stock_model_denies(make_case, pair):
    case = make_case(*pair)
    call = partial(write, case, inputs=encode_chat(case.processor, IMAGE, DESCRIBE), check=True, output_logits=True)
    with threshold(case, 1e6):
        _, output = call()
    odds = glimpse_odds(case, IMAGE[0]).amax(0) + certainties(case, torch.cat(output.logits))
    assert_close(odds_of(output.reviews[0]), odds)
    middle, expected = split_at_median(odds)
    with threshold(case, middle):
        texts, output = call()
    (review,) = output.reviews
    assert_close(torch.tensor([thing.confidence for thing in review.things]), odds_of(review).sigmoid())
    assert texts == [expected] == [review.text] and review.untrimmed == TEXT and review.checked
    assert output.sequences[0, -1] == 2
    assert (case.folder / f"modeling_{pair[1].replace('+', '_')}_{FAMILIES[pair[0]]['model_type']}.py").exists()


@pytest.mark.parametrize("method", METHODS)
def test_the_first_method_writes_as_it_does_alone(make_case, method):
    alone, pair = (make_case("llava", name).generate((DESCRIBE, IMAGE)) for name in (method, f"{method}+check"))
    assert_close(torch.stack(pair.scores), torch.stack(alone.scores))


@pytest.mark.parametrize("method", ["check", "seeme+check"])
@pytest.mark.parametrize(
    "options",
    [{}, {"num_beams": 2}, {"do_sample": True, "num_return_sequences": 2}, {"cache_implementation": "static"}],
    ids=["greedy", "beams", "sampling", "static"],
)
def test_batches_equal_their_rows_alone(make_case, method, options):
    case = make_case("llava", method)
    rows = [(DESCRIBE, IMAGE), ("Write a story.", IMAGE), ("What do you see?", [photo(7)]), (DESCRIBE, [])]
    texts = [TEXT, TEXT, "It is day. A cat is here. A dog is here.", TEXT]
    copies = options.get("num_return_sequences", 1)
    with threshold(case, 1e6):
        found, batch = write(case, *rows, texts=texts, **options)
        alone = [write(case, row, texts=[text])[1].reviews[0] for row, text in zip(rows, texts, strict=True)]
    assert found[::copies] == found[copies - 1 :: copies] == ["It is day.", TEXT, "It is day.", TEXT]
    assert [review.checked for review in batch.reviews[::copies]] == [True, False, True, False]
    for together, one in zip(batch.reviews[::copies], alone, strict=True):
        assert_close(odds_of(together), odds_of(one))


def test_a_thing_stays_if_any_image_confirms_it(case):
    images = [photo(1), photo(2)]
    with threshold(case, 1e6):
        _, output = write(case, inputs=encode_chat(case.processor, images, DESCRIBE))
    assert_close(odds_of(output.reviews[0]), stock_odds(case, images))


def test_the_count_is_the_stock_models(case):
    case = copy.copy(case)
    case.model = load(case.folder, mitigation={"count_weight": 0.5})
    questions = [f"How many {one} are there? Answer with a number." for one in ("dogs", "cats", "buses", "apples")]
    counts = stock_answers(case, partial(encode_chat, case.processor, IMAGE), questions, "1234567890", denying=1)
    _, output = write(case, inputs=encode_chat(case.processor, IMAGE, DESCRIBE))
    assert_close(odds_of(output.reviews[0]), stock_odds(case, IMAGE) + 0.5 * (counts - 4))


def test_a_call_can_decide(case):
    with threshold(case, 1e6):
        assert write(case, check=False)[0] == [TEXT]
        assert write(case, ("Write a story.", IMAGE), check=True)[0] == ["It is day."]
        with case.model.mitigation_disabled():
            assert write(case)[0] == [TEXT]


def test_the_loop_guard_acts_on_descriptions_only(case):
    said = "It is a fine day."
    rows, loop = [(DESCRIBE, IMAGE), ("Transcribe it.", IMAGE), (DESCRIBE, IMAGE)], f"{said} {said} {said}"
    texts, _ = write(case, *rows, texts=[loop, loop, f"The image is a page of a song. {loop}"])
    assert [text.count(said) for text in texts] == [2, 3, 3]


@pytest.mark.parametrize(
    ("prompt", "checked"),
    [
        ("USER: <image>\n ASSISTANT:", True),
        ("<image>Describe this image.", True),
        ("USER: Tell a story. ASSISTANT: No.</s>USER: <image>\nDescribe it. ASSISTANT:", True),
        ("USER: <image>\nDescribe it. ASSISTANT: A dog.</s>USER: Tell a story. ASSISTANT:", False),
        ("USER: Transcribe each image. ASSISTANT: Yes.</s>USER: <image>\n ASSISTANT:", False),
        ("SYSTEM: Transcribe each image. USER: <image>\n ASSISTANT:", False),
        ('USER: <image>\nDescribe it. ASSISTANT: {"caption": "', False),
    ],
)
def test_the_newest_instruction_decides(case, prompt, checked):
    inputs = dict(case.processor(text=[prompt], images=IMAGE, return_tensors="pt"))
    assert write(case, inputs=inputs)[1].reviews[0].checked == checked


def test_a_sentence_ends_where_the_model_could_have_ended_it(case):
    case, stop = copy.copy(case), Spelling(case.processor.tokenizer).encode(".")[0]
    case.model = load(case.folder, mitigation={"threshold": 1e6})
    text = "It is day. The sky is very blue over a dog."
    start = case.encode((DESCRIBE, IMAGE))["input_ids"].shape[1]
    at = len(Spelling(case.processor.tokenizer).encode(" It is day. The sky is very blue"))
    steps = []

    def favour_a_stop(_, __, logits):
        steps.append(None)
        return logits.index_fill(-1, torch.tensor([stop]), 50.0 if len(steps) == at + 1 else -50.0)

    case.model.lm_head.register_forward_hook(favour_a_stop)
    texts, output = write(case, texts=[text], output_scores=True)
    assert texts == ["It is day. The sky is very blue."]
    assert len(output.scores) == output.untrimmed_sequences.shape[1] - start


def test_a_streamer_gets_each_sentence_once_it_is_checked(case):
    middle, expected = split_at_median(stock_odds(case, IMAGE))
    pieces, written = [], []

    class Recorder(TextStreamer):
        def on_finalized_text(self, text, stream_end=False):
            pieces.append((text, len(written)))

    def count(input_ids, _):
        written.append(None)
        return torch.tensor([False])

    streamer = Recorder(case.processor.tokenizer, skip_prompt=True, skip_special_tokens=True)
    with threshold(case, middle):
        assert write(case, streamer=streamer, stopping_criteria=[count], check=True)[0] == [expected]
    assert "".join(text for text, _ in pieces).strip() == expected
    first = len(Spelling(case.processor.tokenizer).encode(" It is day. A"))
    assert next(step for text, step in pieces if text.strip()) <= first


@pytest.mark.parametrize("method", ["check", "paint+check", "seeme+check"])
@pytest.mark.parametrize("cache", ["dynamic", "static"])
def test_a_second_turn_sees_the_checked_text(make_case, method, cache):
    case = make_case("llava", method)
    extra = case.encode((DESCRIBE, []), add_special_tokens=False)["input_ids"]
    prompt = case.encode((DESCRIBE, IMAGE))["input_ids"].shape[1]
    with threshold(case, 1e6):
        _, first = write(case, cache_implementation=cache)
        assert cache_of(first).get_seq_length() == prompt
        ids = torch.cat([first.sequences, extra], dim=1)
        inputs = {"input_ids": ids, "attention_mask": torch.ones_like(ids)}
        texts, second = write(case, inputs=inputs, past_key_values=cache_of(first), output_logits=True)
    assert texts == ["It is day."]
    expected = glimpse_odds(case, IMAGE[0])[0] + certainties(case, torch.cat(second.logits))
    assert_close(odds_of(second.reviews[0]), expected)
    if method != "seeme+check":  # SeeMe chooses its tokens by the turn that brings the image.
        _, resent = write(case, inputs=case.encode(("", IMAGE)) | inputs, output_logits=True)
        assert_close(torch.stack(second.logits), torch.stack(resent.logits))


WITHOUT_TOKENENG = """
import json, shutil, torch, transformers as t, without_torchvision
from PIL import Image
folder, image, saved, script = sys.argv[1:]
script, steps = json.loads(script), []
def dictate(ids, scores):
    steps.append(ids.shape[1])
    return torch.full_like(scores, -1e4).index_fill(1, ids.new_tensor([script[steps[-1] - steps[0]]]), 0)
options = {"trust_remote_code": True, "dtype": "float32"}
calls = {"max_new_tokens": len(script), "logits_processor": [dictate]}
chat = [{"role": "user", "content": [{"type": "image", "image": image}, {"type": "text", "text": "Describe it."}]}]
pipe = t.pipeline("image-text-to-text", folder, **options)
pipe.model.config.mitigation = {"threshold": 1e6}
piped = pipe(text=chat, generate_kwargs=dict(calls), return_full_text=False)[0]["generated_text"]
shutil.rmtree(folder)
pipe.model.save_pretrained(saved)
model = t.AutoModelForImageTextToText.from_pretrained(saved, **options)
steps.clear()
print("\\n" + json.dumps([piped.strip(), *model.ask(pipe.processor, Image.open(image), ["Describe it."], **calls)]))
"""


@pytest.mark.parametrize("pair", [("smolvlm", "check"), ("mplug_owl2", "pai+check")], ids=" ".join)
def test_pipeline_ask_and_saving_without_tokeneng(make_case, pair, photo_file, tmp_path):
    case = make_case(*pair)
    folder, script = (
        shutil.copytree(case.folder, tmp_path / "copy"),
        Spelling(case.processor.tokenizer).encode(f" {TEXT}"),
    )
    arguments = (folder, photo_file, tmp_path / "saved", json.dumps(script))
    options = {"blocked": ["tokeneng"], "cwd": Path(__file__).parent, "HF_MODULES_CACHE": str(tmp_path / "modules")}
    assert json.loads(python(WITHOUT_TOKENENG, *arguments, **options).splitlines()[-1]) == ["It is day."] * 2


@pytest.fixture
def dictated(case, monkeypatch):
    """Every checkpoint writes TEXT, whoever loads it."""
    from transformers import GenerationMixin

    stock = GenerationMixin.generate

    def generate(self, prompt, **options):
        options["logits_processor"] = [dictation(case, [TEXT], prompt.shape[1])]
        return stock(self, prompt, **options)

    monkeypatch.setattr(GenerationMixin, "generate", generate)


def test_run_verify_and_inspect(case, dictated, photo_file, tmp_path, monkeypatch):
    middle, expected = split_at_median(stock_odds(case, IMAGE))
    folder = tokeneng.export(case.source, "check", tmp_path / "out", settings={"threshold": middle})
    command = ["run", folder, "--image", photo_file, "--dtype", "float32"]
    found = json.loads(cli(*command, "--check", "--json").stdout)
    assert (found["text"], found["untrimmed"], found["checked"], found["stopped_by"]) == (expected, TEXT, True, "end")
    assert {thing["name"]: thing["kept"] for thing in found["things"]} == {n: f" {n} " in expected for n in NAMES}
    shown = cli(*command, "--check")
    assert shown.stdout.strip() == expected
    assert [name for name in NAMES if f"{name} (" in shown.stderr] == [n for n in NAMES if f" {n} " not in expected]
    assert not json.loads(cli(*command, "--no-check", "--json").stdout)["checked"]

    strict = tokeneng.export(case.source, "check", tmp_path / "strict", settings={"threshold": 50})
    drawn = cli("inspect", strict, "--image", photo_file, "-o", tmp_path / "drawn.png")
    assert "4 of 4 things denied" in drawn.output
    colours = {colour for _, colour in Image.open(tmp_path / "drawn.png").crop((600, 0, 1200, 60)).getcolors(10**6)}
    assert len({(red, green, blue) for red, green, blue in colours if red > blue + 60}) >= 4

    monkeypatch.undo()
    assert "cuts what is denied" in tokeneng.verify(folder)["checks"]["self-check"]


def test_tune_calibrates_without_truth_and_measures_with_it(case, dictated, tmp_path, synonyms, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "photos").mkdir()
    for index in range(5):
        photo(index).save(tmp_path / "photos" / f"{index}.PNG")
    (tmp_path / "photos" / "._0.PNG").write_text("not an image")
    command = ["tune", "--model", case.source, "--method", "check", "--images", "photos", "--dtype", "float32"]
    assert "denies 25%" in cli(*command, "--share", 0.25).output
    preset = json.loads(Path("check-preset.json").read_text())
    odds = torch.cat([stock_odds(case, [photo(index)], PROMPT) for index in range(5)])
    assert preset["calibration"]["things"] == 20
    assert preset["settings"]["threshold"] == pytest.approx(float(odds.quantile(0.25)), abs=1e-3)
    for method in ("check", "paint+check"):
        folder = tokeneng.export(case.source, method, preset="check-preset.json")
        assert load(folder).config.mitigation["threshold"] == preset["settings"]["threshold"]

    Path("truth.json").write_text(json.dumps({f"{index}.PNG": ["car"] for index in range(5)}))
    measured = cli(*command, "--share", 1, "--truth", "truth.json", "--synonyms", synonyms, "--force")
    assert "invent an object went from 100.0% to" in measured.output


def test_eval_takes_the_base_answers_from_the_untrimmed_ones(case, dictated, tmp_path, synonyms, photo_file):
    folder = tokeneng.export(case.source, "check", tmp_path / "out", settings={"threshold": 1e6})
    (tmp_path / "truth.json").write_text(json.dumps({photo_file.name: ["dog"]}))
    options = {"images": tmp_path, "truth": tmp_path / "truth.json", "synonyms": synonyms, "output": tmp_path / "r"}
    results = tokeneng.eval("chair", folder, **options)
    assert json.loads(Path(results["results"]).read_text())["items"][0]["answers"] == [TEXT, "It is day."]
    assert [run["scores"]["chair_s"] for run in results["runs"]] == [100, 0]


def test_refusals(case, make_case, photo_file, llava_copy, tmp_path):
    export = ["export", "--model", llava_copy, "-o", tmp_path / "out", "--method"]
    assert_refused(cli(*export, "check+paint"), "only check can follow")
    assert_refused(cli(*export, "paint+chek"), "Did you mean 'check'")
    assert_refused(cli(*export, "vcd+check", "--format", "onnx"), "no onnx export")
    assert_refused(cli(*export, "check", "--set", "threshold=nan"), "finite number")
    assert_refused(cli("run", make_case("llava", "vcd").folder, "--image", photo_file, "--check"), "--method check")
    (llava_copy / "chat_template.json").unlink()
    assert_refused(cli(*export, "check"), "chat template")
    assert catalog.refusal("paint+check", "mplug_owl2", "torch") == catalog.refusal("paint", "mplug_owl2", "torch")
    for name, error in (("things.txt", "things.txt"), ("tokenizer.json", "tokenizer")):
        folder = shutil.copytree(case.folder, tmp_path / name, ignore=shutil.ignore_patterns(name))
        with pytest.raises((OSError, ValueError), match=error):
            load(folder)


@pytest.mark.parametrize("closing", ["", "\n</think>\n\n"])
def test_reasoning_is_neither_cut_nor_guarded(make_case, closing):
    case = make_case("llava", "paint+check")
    text = f"{chat_text(case.processor, 1, DESCRIBE)}<think>\n{closing}"
    inputs = dict(case.processor(text=[text], images=[IMAGE], return_tensors="pt"))
    draft = "It is day. A dog is here. A cat is here. A cat is here. So."
    with threshold(case, 1e6):
        assert write(case, texts=[draft], inputs=inputs)[0] == ["It is day." if closing else draft]


@pytest.mark.parametrize("method", ["check", "paint+check", "seeme+check"])
def test_a_cache_is_freed_with_its_output(make_case, method):
    case = make_case("llava", method)
    gc.disable()
    try:
        _, output = write(case, (DESCRIBE, IMAGE), (DESCRIBE, [photo(1)]))
        request = weakref.ref(cache_of(output).request)
        del output
        assert request() is None
    finally:
        gc.enable()
