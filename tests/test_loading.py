"""Loading an export as its users do, and `run`, `verify` and `inspect`."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
import transformers
from PIL import Image
from safetensors.torch import load_file, save_file
from support import Case, assert_close, assert_refused, cli, load, python, scores
from tiny import FAMILIES, METHODS, TINY_LLAVA, edit_json, photo

import tokeneng
from tokeneng.inference.loading import pick_dtype
from tokeneng.modeling.photos import open_photo

WITHOUT_TOKENENG = """
import json, transformers as t, without_torchvision
folder, image, saved = sys.argv[1:]
chat = [{"role": "user", "content": [{"type": "image", "image": image}, {"type": "text", "text": "what?"}]}]
for auto in (t.AutoConfig, t.AutoModel, t.AutoModelForImageTextToText, t.AutoModelForMultimodalLM, None):
    for flag in ({}, {"trust_remote_code": False}):
        try:
            auto.from_pretrained(folder, **flag) if auto else t.pipeline("image-text-to-text", folder, **flag)
        except ValueError:
            continue
        raise SystemExit(f"{auto} loaded without trust_remote_code")
options = {"trust_remote_code": True, "dtype": "float32"}
t.AutoModel.from_pretrained(folder, **options).save_pretrained(saved)
processor = t.AutoProcessor.from_pretrained(folder, trust_remote_code=True)
inputs = processor.apply_chat_template(
    chat, add_generation_prompt=True, tokenize=True, return_dict=True, return_tensors="pt"
)
tokens = t.AutoModelForImageTextToText.from_pretrained(saved, **options).generate(**inputs, max_new_tokens=6)
piped = t.pipeline("image-text-to-text", folder, **options)(text=chat, max_new_tokens=6, return_tensors=True)
print("\\n" + json.dumps([tokens[0, -6:].tolist(), piped[0]["generated_token_ids"][-6:].tolist()]))
"""


@pytest.mark.parametrize("pair", [("llava", "paint"), ("idefics3", "seeme"), ("mplug_owl2", "pai")], ids="+".join)
def test_auto_classes_and_pipeline_without_tokeneng(make_case, pair, photo_file, tmp_path):
    folder, modules = make_case(*pair).folder, str(tmp_path / "modules")
    printed = python(
        WITHOUT_TOKENENG,
        folder,
        photo_file,
        tmp_path / "saved",
        blocked=["tokeneng"],
        cwd=Path(__file__).parent,
        HF_MODULES_CACHE=modules,
    )
    answer = tokeneng.run(folder, photo_file, "what?", max_new_tokens=6, dtype="float32", compare=True)
    assert json.loads(printed.splitlines()[-1]) == [answer.token_ids] * 2 != [answer.base.token_ids] * 2


@pytest.mark.parametrize(
    ("family", "method", "settings"),
    [
        ("llava", "paint", {"alpha": 2.0, "gamma": 1, "summary_ratio": 0.2, "summary_layer": 2}),
        ("idefics3", "paint", {"ratio": 0.6, "boost_first_token": True, "gamma": 2.0}),
        ("llava_next", "seeme", {"select": 0, "layer": 1}),
        ("llava", "seeme", {"select": 999, "neighbors": 99, "ratio": 0, "pool_originals": False, "layer": 3}),
    ],
)
def test_settings_overridden_at_load(make_case, family, method, settings, tmp_path):
    case = make_case(family, method)
    model = load(case.folder, mitigation=settings)
    output = case.generate(model=model)
    assert_close(scores(output), case.expected(output.sequences[0], **settings))
    model.save_pretrained(tmp_path)
    assert load(tmp_path).config.mitigation == case.settings | settings


@pytest.mark.parametrize("seed", range(12))
def test_random_settings_and_prompts(make_case, seed):
    rng = np.random.default_rng(seed)
    case = make_case(["llava", "idefics3", "llava_next"][seed % 3], ["paint", "seeme"][seed % 2])
    settings = {"ratio": rng.random(), "alpha": 2 * rng.random(), "beta": rng.random(), "gamma": 1 + rng.random()}
    settings |= {
        "layer": int(rng.integers(1, 4)),
        "select": int(rng.integers(30)),
        "neighbors": int(rng.integers(1, 4)),
    }
    settings = {name: value for name, value in settings.items() if name in case.settings}
    row = (
        "x" * rng.integers(90),
        [photo(seed + n, *rng.integers(16, 120, 2).tolist()) for n in range(rng.integers(1, 4))],
    )
    output = case.generate(row, model=load(case.folder, mitigation=settings))
    assert_close(scores(output), case.expected(output.sequences[0], row, **settings))


@pytest.mark.parametrize("size", [(32, 32), (64, 48), (48, 64), (100, 20), (21, 99), (64, 43), (200, 190)], ids=str)
def test_llava_next_disabled_at_each_aspect_ratio(make_case, size):
    case, row = make_case("llava_next", "seeme"), ("what?", [photo(3, *size)])
    with case.model.mitigation_disabled():
        assert_close(scores(case.generate(row)), scores(case.generate(row, model=case.stock)))


@pytest.mark.parametrize("settings", [{"alfa": 1}, {"alpha": float("nan")}, {"end_layer": 99}, {"method": "seeme"}, 3])
def test_bad_settings_at_load(make_case, settings):
    with pytest.raises(ValueError, match="alpha|end_layer|holds 'paint'|dict of settings"):
        load(make_case("llava", "paint").folder, mitigation=settings)


def test_old_transformers_is_named(make_case, monkeypatch):
    monkeypatch.setattr(transformers, "__version__", "4.57.6")
    with pytest.raises(ImportError, match=r"transformers>=5\.2\.0"):
        exec((make_case("llava", "paint").folder / "modeling_paint_llava.py").read_text(), {})


def test_missing_weight_is_never_random(make_case, tmp_path):
    folder = shutil.copytree(make_case("llava", "paint").folder, tmp_path / "copy")
    weights = load_file(folder / "model.safetensors")
    save_file(
        {key: value for key, value in weights.items() if "lm_head" not in key}, tmp_path / "less", {"format": "pt"}
    )
    (tmp_path / "less").replace(folder / "model.safetensors")
    with pytest.raises(ValueError, match="lm_head"):
        load(folder)


@pytest.mark.parametrize("family", FAMILIES)
def test_verify(make_case, family):
    result = json.loads(
        cli("verify", make_case(family, "pai" if family == "qwen3_5" else "seeme").folder, "--json").stdout
    )
    assert list(result["checks"]) == ["files", "code", "weights", "disabled", "method"]


def test_verify_finds_faults(tmp_path):
    idle = tokeneng.export(TINY_LLAVA, "pai", tmp_path / "idle", settings={"alpha": 0, "gamma": 1})
    assert_refused(cli("verify", idle), "does not change the scores")
    with (idle / "model-00001-of-00003.safetensors").open("r+b") as file:
        file.seek(-5, 2)
        file.write(b"12345")
    assert_refused(cli("verify", idle), "model-00001", "does not match")
    assert_refused(cli("verify", TINY_LLAVA), "not a tokeneng export")


def test_verify_finds_files_that_would_load_instead(tmp_path):
    folder = tokeneng.export(TINY_LLAVA, "pai", tmp_path / "out")
    (folder / "model.safetensors").touch()
    assert_refused(cli("verify", folder), "model.safetensors is not in the manifest")


def test_run(make_case, photo_file):
    folder = make_case("llava", "seeme").folder
    run = ("run", folder, "--max-new-tokens", 3, "--json", "--image", photo_file)
    result = json.loads(cli(*run, photo_file, "--compare").stdout)
    assert (len(result["token_ids"]), len(result["base"]["token_ids"]), result["stopped_by"]) == (
        3,
        3,
        "max_new_tokens",
    )
    assert (
        cli(*run, "--temperature", 3, "--seed", 1).stdout
        == cli(*run, "--temperature", 3, "--seed", 1).stdout
        != cli(*run).stdout
    )
    assert_refused(cli(*run, "--image", folder / "config.json"), "cannot be read")
    assert_refused(cli(*run, "--image", "nowhere.png"), "does not exist")
    assert_refused(cli(*run, "--prompt", "<image> what?"), "Remove it")
    assert_refused(cli(*run, "--prompt", "caf\udce9?"), "not UTF-8")
    assert_refused(cli(*run, "--prompt", "what? " * 900), "context is 2048")
    Image.new("RGB", (2000, 1)).save(photo_file.with_name("strip.png"))
    assert_refused(cli(*run, photo_file.with_name("strip.png")), "strip.png", "2000x1")
    assert_refused(cli(*run, "--dtype", "float31"), "float32")
    assert_refused(cli(*run, "--device", "cuda:99"), "no device")


def test_images_as_people_have_them(tmp_path):
    upright, grey, exif = photo(0), photo(0).convert("L"), Image.Exif()
    exif[0x0112] = 6
    full = Image.linear_gradient("L")
    hidden = upright.convert("RGBA")
    hidden.putalpha(0)
    forms = {
        "rotated.png": (upright.transpose(Image.Transpose.ROTATE_90), {"exif": exif}, upright),
        "lossless.webp": (upright, {"lossless": True}, upright),
        "cmyk.tif": (upright.convert("CMYK"), {}, upright),
        "grey.png": (grey, {}, grey),
        "deep.png": (Image.fromarray(np.array(grey).astype(np.uint16) * 257), {}, grey),
        "twelve.tif": (Image.fromarray((np.array(full) / 255 * 4095).round().astype(np.uint16)), {}, full),
        "float.tif": (Image.fromarray(np.array(full, np.float32) / 255), {}, full),
        "bright.tif": (Image.fromarray(np.array(full, np.float32) / 255 * 5), {}, full),
        "bad exif.png": (grey, {"exif": b"Exif\0\0nonsense"}, grey),
        "signed.tif": (Image.fromarray(np.array(full, np.int32) * 8 - 1024), {}, full),
        "alpha.png": (hidden, {}, Image.new("RGB", upright.size, "white")),
    }
    for name, (image, options, expected) in forms.items():
        image.save(tmp_path / name, **options)
        assert np.array_equal(open_photo(tmp_path / name), expected.convert("RGB")), name


DRAWN = ("llava", "idefics3", "llava_next", "qwen2_5_vl", "gemma3", "internvl", "llava_onevision")


@pytest.mark.parametrize("family", [name for name in DRAWN if name in FAMILIES])
def test_inspect(make_case, family, photo_file, tmp_path):
    paint, seeme = (make_case(family, method) for method in ("paint", "seeme"))
    plain, result = paint.plain(), tokeneng.inspect(paint.folder, photo_file, tmp_path / "paint.png", dtype="float32")
    with torch.no_grad():
        gains = plain.gains(plain.see(plain.image_inputs(photo(0))))
    assert result["marked"] == {"local": (gains == 0.7).sum(), "summary": (gains == 0.4).sum()}
    result = json.loads(
        cli("inspect", seeme.folder, "--image", photo_file, "-o", tmp_path / "seeme.png", "--json").stdout
    )
    assert result["marked"] == {"kept": int(0.3 * result["tokens"]), "fused": 5}
    assert (np.array(Image.open(tmp_path / "seeme.png"))[:-40] == (0, 210, 106)).all(-1).any()
    assert_refused(cli("inspect", seeme.folder, "--image", photo_file, "-o", photo_file), "already exists")


@pytest.mark.parametrize("options", [{"is_causal": False}, {"pixel_values_videos": torch.ones(1)}])
def test_inputs_that_would_be_ignored(make_case, options):
    case = make_case("llava", "paint")
    with pytest.raises(ValueError, match=next(iter(options))):
        case.model(**case.encode(("what?", [photo(0)])), **options)


@pytest.mark.parametrize("method", ["paint", "seeme"])
@pytest.mark.parametrize("kind", ["linear", "yarn", "llama3"])
def test_scaled_rotary_positions(source, tmp_path, kind, method):
    folder = shutil.copytree(source("llava"), tmp_path / "source")
    rope = {"rope_type": kind, "factor": 4.0, "original_max_position_embeddings": 16}
    rope |= {"low_freq_factor": 1.0, "high_freq_factor": 4.0} if kind == "llama3" else {}
    edit_json(folder / "config.json", text_config=FAMILIES["llava"]["text_config"] | {"rope_scaling": rope})
    case = Case(folder, tokeneng.export(folder, method, tmp_path / "out", settings=METHODS[method]))
    output = case.generate()
    assert_close(scores(output), case.expected(output.sequences[0]))


def test_ask_with_frequencies_that_follow_the_length(source, tmp_path):
    folder = shutil.copytree(source("llava"), tmp_path / "source")
    rope = {"rope_type": "longrope", "factor": 4.0, "original_max_position_embeddings": 64}
    rope |= {"short_factor": [1.0] * 8, "long_factor": [4.0] * 8}
    edit_json(folder / "config.json", text_config=FAMILIES["llava"]["text_config"] | {"rope_scaling": rope})
    model, processor = tokeneng.load(tokeneng.export(folder, "pai", tmp_path / "out"), dtype="float32")
    prompts = ["A?", "Say what is here. " * 5]
    alone = [model.ask(processor, photo(0), [prompt], max_new_tokens=8)[0] for prompt in prompts]
    assert model.ask(processor, photo(0), prompts, max_new_tokens=8) == alone


@pytest.mark.parametrize("device", ["cuda", "mps"])
def test_gemma_never_gets_float16(tmp_path, device):
    (tmp_path / "config.json").write_text('{"model_type": "check_gemma3"}')
    assert pick_dtype(None, torch.device(device), tmp_path) == torch.bfloat16


def test_float16_weights_stay_float16_on_cuda(make_case, monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_bf16_supported", lambda **_: True)
    assert pick_dtype(None, torch.device("cuda"), TINY_LLAVA) == torch.float16
    assert pick_dtype(None, torch.device("cuda"), make_case("llava", "paint").folder) == torch.bfloat16
