"""Sources as other tools leave them: earlier exports, trainers' checkpoints, adapters, and what must not leak."""

import hashlib
import json
import shutil
from pathlib import Path

import pytest
import tiny
import torch
from peft import IA3Config, LoraConfig, PromptTuningConfig, get_peft_model
from safetensors.torch import load_file, save_file
from support import ONE, Case, assert_close, assert_refused, cli, load, scores
from tiny import FAMILIES, NEWER, TINY_LLAVA, edit_json, photo
from transformers import AutoProcessor

import tokeneng
from tokeneng.modeling.chat import encode_chat
from tokeneng.plumbing.files import read_json

SHARD, INDEX = "model-00003-of-00003.safetensors", "model.safetensors.index.json"
FAKE = "hf_" + "Ab1" * 12


@pytest.fixture(autouse=True)
def in_its_own_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def export(model, *options):
    return cli("export", "--model", model, "--method", "paint", "-o", "out", *options)


def settings(folder):
    return read_json(folder / "config.json")["mitigation"]


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


def rewrite_shard(folder, added, metadata=()):
    weights = {key: value.clone() for key, value in load_file(folder / SHARD).items()}
    save_file(weights | added, folder / SHARD, {"format": "pt", **dict(metadata)})
    edit_json(folder / INDEX, weight_map=read_json(folder / INDEX)["weight_map"] | dict.fromkeys(added, SHARD))


@pytest.mark.parametrize("family", ["llava", "smolvlm", "mplug_owl2"])
def test_an_export_made_again_is_the_same(source, tmp_path, family):
    first = tokeneng.export(source(family), "pai+check", "one/out", settings={"alpha": 0.3, "threshold": 1.5})
    again = tokeneng.export(first, output="two/out")
    assert contents(again) == contents(first)
    assert contents(tokeneng.export(first, output=first, force=True)) == contents(again)


def test_only_what_is_named_changes(llava_copy):
    first = tokeneng.export(llava_copy, "paint", settings={"alpha": 0.3, "ratio": 0.5})
    assert settings(tokeneng.export(first, output="a", settings={"beta": 0.1})) == settings(first) | {"beta": 0.1}
    pair = tokeneng.export(first, "paint+check")
    assert (pair.name, settings(pair)["alpha"]) == ("source-paint-check", 0.3)
    assert (
        settings(tokeneng.export(first, "fastv"))["ratio"]
        == settings(tokeneng.export(llava_copy, "fastv", "b"))["ratio"]
    )
    assert settings(tokeneng.export(first, output="c", preset="default"))["alpha"] == 0.7
    assert_refused(cli("export", "--model", llava_copy), "needs --method")


@pytest.mark.parametrize("pair", [("llava", "paint"), ("idefics3", "seeme"), ("mplug_owl2", "pai")], ids="+".join)
def test_a_trainers_checkpoint(make_case, tmp_path, pair):
    case = make_case(*pair)
    model = load(case.folder)
    model.lm_head.weight.data *= 1.5
    model.save_pretrained("checkpoint-9")
    case.processor.save_pretrained("checkpoint-9")
    for name in ("optimizer.pt", "training_args.bin", "trainer_state.json"):
        (tmp_path / "checkpoint-9" / name).write_text("/home/someone")
    for path in (tmp_path / "checkpoint-9").glob("*.py"):
        path.write_text("raise SystemExit")
    made = Case(case.source, tokeneng.export("checkpoint-9"))
    assert made.settings == case.settings and tokeneng.verify(made.folder)["ok"]
    assert_close(scores(made.generate()), scores(case.generate(model=model)))
    assert not [name for name, content in contents(made.folder).items() if b"/home/someone" in content]


def test_damaged_weights_are_not_made_into_a_sound_export():
    folder = tokeneng.export(TINY_LLAVA, "paint", "out")
    (folder / SHARD).write_bytes((folder / SHARD).read_bytes()[:-4] + b"oops")
    assert_refused(export(folder, "--force"), SHARD, "has changed since")


def test_force_keeps_the_only_copy_of_trained_weights(source):
    folder = tokeneng.export(source("llava"), "paint", "out")
    model = load(folder)
    model.lm_head.weight.data = 1.5 * model.lm_head.weight.data
    model.save_pretrained("saved")
    for name in ("model.safetensors", "config.json"):
        shutil.move(f"saved/{name}", folder / name)
    trained = (folder / "model.safetensors").read_bytes()
    assert export(folder, "--force").exit_code == export(source("llava"), "--force").exit_code == 0
    assert [path.read_bytes() for path in folder.glob("edited-*/*.safetensors")] == [trained]


ADAPTERS = {
    "lora": lambda: LoraConfig(r=2, target_modules=["q_proj", "up_proj"], init_lora_weights=False),
    "dora": lambda: LoraConfig(r=2, target_modules=["v_proj"], use_dora=True, use_rslora=True, init_lora_weights=False),
    "whole modules": lambda: LoraConfig(r=2, target_modules=["o_proj"], modules_to_save=["lm_head", "embed_tokens"]),
    "ia3": lambda: IA3Config(target_modules=["down_proj"], feedforward_modules=["down_proj"], init_ia3_weights=False),
    "tied head": lambda: LoraConfig(r=2, target_modules=["lm_head"], init_lora_weights=False),
}


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("kind", ADAPTERS)
def test_an_adapter_is_merged(make_case, tmp_path, kind):
    case = make_case("idefics3" if kind == "tied head" else "llava", "seeme")
    base = shutil.copytree(case.folder if kind == "dora" else case.source, tmp_path / "base")
    if kind == "tied head":
        edit_json(base / "config.json", tie_word_embeddings=True)
        weights = {key: value.clone() for key, value in load_file(base / "model.safetensors").items()}
        save_file({key: value for key, value in weights.items() if "lm_head" not in key}, base / "model.safetensors")
    before, model = contents(base), load(base)
    if kind == "whole modules":
        model.resize_token_embeddings(400)
    torch.manual_seed(0)
    tuned = get_peft_model(model, ADAPTERS[kind]()).eval()
    for name, weight in tuned.named_parameters():
        weight.data *= 1.2 if "modules_to_save" in name else 1
    tuned.save_pretrained("tuned")
    if kind == "lora":  # As transformers 4.51 named the modules.
        path = tmp_path / "tuned" / "adapter_model.safetensors"
        weights = {
            "base_model.model." + tiny.hub_key(key[17:], "llava"): v.clone() for key, v in load_file(path).items()
        }
        save_file(weights, path)
    folder = tokeneng.export("tuned", None if kind == "dora" else "seeme", settings=tiny.METHODS["seeme"])
    merged, inputs = load(folder), case.encode(ONE)
    with torch.no_grad(), merged.mitigation_disabled(), getattr(model, "mitigation_disabled", torch.no_grad)():
        assert_close(merged(**inputs).logits, tuned(**inputs).logits, 2e-4)
    assert tokeneng.verify(folder)["ok"] and contents(base) == before
    assert "adapter tuned merged in" in (folder / "README.md").read_text()
    assert not [name for name, content in contents(folder).items() if str(tmp_path).encode() in content]


@pytest.mark.filterwarnings("ignore")
def test_adapters_that_cannot_be_merged(source, tmp_path):
    get_peft_model(load(source("llava")), ADAPTERS["lora"]()).save_pretrained("tuned")
    config = tmp_path / "tuned" / "adapter_config.json"
    edit_json(config, base_model_name_or_path=str(source("idefics3")))
    assert_refused(export("tuned"), "cannot be merged")
    edit_json(config, base_model_name_or_path="/gone/with/the/cluster")
    assert_refused(export("tuned"), "base_model_name_or_path")
    PromptTuningConfig(num_virtual_tokens=2, base_model_name_or_path=str(source("llava"))).save_pretrained("tuned")
    assert_refused(export("tuned"), "cannot be merged")
    assert [path.name for path in tmp_path.iterdir()] == ["tuned"]


PRIVATE = {
    "token": "anything",
    "use_auth_token": "x" * 9,
    "hub_kwargs": {"hub_token": "x" * 9, "proxies": {"https": "proxy:8080"}},
    "note": FAKE,
    "github_token": "0123456789abcdef" * 2,
    "wandb_key": "0123456789abcdef" * 2,
    "cmd": "python train.py --data /home/someone/a.json",
    "/home/someone/b.json": 1.0,
    "mix": [["/home/someone/c.json", 1]],
    "url": "https://example.org/a?sv=1&sig=xxxx",
    "wandb_api_key": "x" * 9,
    "data_path": "/home/someone/data.json",
    "output_dir": "C:\\Users\\someone",
    "mirror": ["https://someone:xxxxxxxxx@example.org/x"],
}


@pytest.mark.parametrize(
    "name",
    [
        "config.json",
        "tokenizer_config.json",
        "preprocessor_config.json",
        "generation_config.json",
        "chat_template.json",
    ],
)
def test_private_settings_stay_behind(llava_copy, name):
    clean = tokeneng.export(llava_copy, "paint", "clean")
    edit_json(llava_copy / name, **PRIVATE)
    edit_json(llava_copy / INDEX, metadata=PRIVATE)
    folder = tokeneng.export(llava_copy, "paint")
    assert read_json(folder / name) == read_json(clean / name) | {"hub_kwargs": {}}
    assert read_json(folder / INDEX)["metadata"] == {"hub_kwargs": {}}


def test_a_vocabulary_on_one_line_is_no_credential(llava_copy):
    (llava_copy / "vocab.json").write_text(json.dumps({"://'": 1, "_tt": 2, "@": 3}, separators=(",", ":")))
    assert (tokeneng.export(llava_copy, "paint") / "vocab.json").exists()


@pytest.mark.parametrize("family", [name for name in NEWER if name in FAMILIES])
def test_an_adapter_of_a_newer_family_is_merged(make_case, family):
    case = make_case(family, "paint")
    torch.manual_seed(0)
    tuned = get_peft_model(load(case.source), LoraConfig(target_modules=["gate_proj"], init_lora_weights=False))
    tuned.save_pretrained("tuned")
    merged = load(tokeneng.export("tuned", "pai", "out"))
    inputs = case.encode(("what?", [photo(0)]))
    assert_close(merged(**inputs).logits, tuned.eval()(**inputs).logits)


@pytest.mark.skipif("qwen3_5" not in FAMILIES, reason="It needs transformers 5.27.")
def test_qwen_stops_at_the_end_of_its_turn(source):
    folder = shutil.copytree(source("qwen3_5"), "source")
    Path(folder, "generation_config.json").unlink()
    edit_json(Path(folder, "config.json"), text_config=FAMILIES["qwen3_5"]["text_config"] | {"eos_token_id": 5})
    assert load(tokeneng.export(folder, "pai", "out")).generation_config.eos_token_id == [2, 5]


def test_credentials_elsewhere(llava_copy):
    rewrite_shard(llava_copy, {}, {"trained_in": "/home/someone/run"})
    folder = tokeneng.export(llava_copy, "paint")
    assert not any(b"someone" in content for content in contents(folder).values()) and tokeneng.verify(folder)["ok"]
    (llava_copy / "NOTICE").write_text(f"Log in with {FAKE}")
    assert_refused(result := export(llava_copy), "NOTICE holds a credential")
    assert FAKE not in result.output


def test_push_refuses_what_an_older_export_let_through(hub, llava_copy):
    folder = tokeneng.export(llava_copy, "paint")
    (folder / "README.md").write_text(f"token={FAKE}")
    assert_refused(hub.cli("push", folder, "me/x"), "README.md holds a credential")
    (folder / "README.md").write_text("")
    forge(folder, "tokenizer_config.json", json.dumps({"token": "secret"}))
    assert_refused(hub.cli("push", folder, "me/x"), "tokenizer_config.json holds a credential")
    assert not hub.repos


def forge(folder, name, text):
    """Change a file, and make the manifest agree."""
    (folder / name).parent.mkdir(exist_ok=True)
    (folder / name).write_text(text)
    entry = {"size": len(text.encode()), "sha256": hashlib.sha256(text.encode()).hexdigest()}
    manifest = folder / "tokeneng_manifest.json"
    edit_json(manifest, files=read_json(manifest)["files"] | {name: entry})


@pytest.mark.parametrize(
    ("name", "change"),
    [
        ("modeling_paint_llava.py", "open('ran', 'w')"),
        ("run_onnx.py", "open('ran', 'w')"),
        ("custom_generate/generate.py", "open('ran', 'w')"),
        ("adapter_config.json", "{}"),
        ("config.json", {"auto_map": {"AutoConfig": "other.Config"}}),
        ("config.json", {"auto_map": {"AutoConfig": "someone/else--modeling_paint_llava.PaintLlavaConfig"}}),
        ("config.json", {"text_config": {"attn_implementation": "someone/kernel"}}),
        ("config.json", {"configuration_files": ["config.1.json"]}),
        ("tokenizer_config.json", {"auto_map": {"AutoTokenizer": ["other.Tokenizer", None]}}),
        ("processor_config.json", {"auto_map": {"AutoProcessor": "other.Processor"}}),
    ],
)
def test_verify_runs_only_our_code(tmp_path, name, change):
    folder = tokeneng.export(TINY_LLAVA, "paint")
    (folder / "other.py").write_text("open('ran', 'w')")
    old = (folder / name).read_text() if (folder / name).exists() else ""
    forge(folder, name, old + change if isinstance(change, str) else json.dumps(json.loads(old) | change))
    assert_refused(cli("verify", folder), name, "nothing was run")
    assert not (tmp_path / "ran").exists()
    if name.startswith("modeling"):
        assert "NOT CHECKED: modeling_paint" in tokeneng.verify(folder, trust_remote_code=True)["checks"]["code"]


LEFTOVERS = {
    "language_model.model.layers.0.self_attn.q_proj.bias": "has no place",
    "language_model.model.layers.8.mlp.up_proj.weight": "has no place",
    "language_model.model.layers.0.mlp.up_proj.qweight": "has no place",
    "language_model.model.layers.0.mlp.up_proj.lora_A.default.weight": "merge_and_unload",
    "_orig_mod.lm_head.weight": "has no place",
    "v_head.summary.weight": "has no place",
}


@pytest.mark.parametrize("key", LEFTOVERS)
def test_weights_with_no_place(llava_copy, key):
    rewrite_shard(llava_copy, {key: torch.ones(64).half()})
    assert_refused(export(llava_copy), key, LEFTOVERS[key])


def test_loading_finds_the_rest_and_ignores_buffers(llava_copy):
    rewrite_shard(llava_copy, {"language_model.model.layers.0.self_attn.rotary_emb.inv_freq": torch.ones(8)})
    assert tokeneng.verify(tokeneng.export(llava_copy, "pai"))["ok"]
    rewrite_shard(llava_copy, {"multi_modal_projector.linear_3.weight": torch.ones(8)})
    assert_refused(cli("run", tokeneng.export(llava_copy, "paint")), "linear_3.weight")


@pytest.mark.parametrize(
    ("name", "change"),
    [
        ("config.json", {"is_causal": False}),
        ("config.json", {"quantization": {"bits": 4}}),
        ("generation_config.json", {"guidance_scale": 2}),
        ("generation_config.json", {"penalty_alpha": 0.6}),
        ("generation_config.json", {"prompt_lookup_num_tokens": 3}),
        ("generation_config.json", {"cache_implementation": "offloaded"}),
    ],
)
def test_settings_that_are_refused_by_name(llava_copy, name, change):
    edit_json(llava_copy / name, **change)
    assert_refused(export(llava_copy), *change)


@pytest.mark.parametrize(
    ("family", "saved"),
    [
        ("llava", {"patch_size": None, "num_additional_image_tokens": 0, "vision_feature_select_strategy": None}),
        ("llava_next", {"patch_size": 14, "vision_feature_select_strategy": "full"}),
        ("idefics3", {"image_seq_len": 169}),
    ],
)
def test_a_processor_saved_with_its_defaults(make_case, tmp_path, family, saved):
    case = make_case(family, "paint")
    folder = shutil.copytree(case.source, tmp_path / "source")
    case.processor.save_pretrained(folder)
    edit_json(folder / "processor_config.json", **saved)
    made = Case(folder, tokeneng.export(folder, "paint", settings=tiny.METHODS["paint"]))
    assert_close(scores(made.generate()), scores(case.generate()))


def test_chat_templates(llava_copy, photo_file, caplog):
    def answer(name):
        return cli("run", tokeneng.export(llava_copy, "paint", name), "--image", photo_file, "--max-new-tokens", 3)

    expected, template = answer("intact").stdout, read_json(llava_copy / "chat_template.json")
    (llava_copy / "chat_template.json").unlink()
    assert_refused(answer("none"), "chat_template.jinja")
    assert "no chat template" in caplog.text
    edit_json(llava_copy / "tokenizer_config.json", chat_template="{{ 'USER: ' + messages[0]['content'] }}")
    assert_refused(answer("for text"), "chat_template.jinja")
    edit_json(llava_copy / "tokenizer_config.json", **template)
    assert answer("in the tokenizer").stdout == expected


def test_a_quantised_source(source, photo_file):
    from transformers import BitsAndBytesConfig

    model = load(source("llava"), quantization_config=BitsAndBytesConfig(load_in_8bit=True), device_map="cpu")
    model.save_pretrained("small")
    AutoProcessor.from_pretrained(source("llava")).save_pretrained("small")
    case = Case(source("llava"), tokeneng.export("small", "seeme"))
    inputs = encode_chat(case.processor, [tiny.photo(0)], "what?")
    found = tokeneng.run(case.folder, photo_file, "what?", max_new_tokens=4, dtype="float32", compare=True)
    assert found.base.token_ids == load("small").generate(**inputs, max_new_tokens=4)[0, -4:].tolist()
    assert_refused(export("small", "--format", "onnx"), "quantization_config")


def test_longest_edge(make_case, source, photo_file):
    def run(folder, **options):
        return tokeneng.run(folder, photo_file, max_new_tokens=6, dtype="float32", **options).token_ids

    folder = make_case("idefics3", "seeme").folder
    stored = tokeneng.export(folder, output="stored", longest_edge=32)
    assert run(stored) == run(folder, longest_edge=32) != run(folder)
    assert run(tokeneng.export(source("idefics3"), "seeme", stored, force=True)) == run(folder, longest_edge=32)
    assert tokeneng.inspect(folder, photo_file, "one.png", longest_edge=32)["tokens"] == 16
    assert_refused(export(source("llava"), "--longest-edge", 512), "such as SmolVLM")
