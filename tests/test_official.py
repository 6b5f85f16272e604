"""Against what each method's official code computes on the tiny LLaVA."""

import pytest
import torch
from safetensors.torch import load_file
from support import assert_close, cache_of, load, scores
from tiny import REFERENCE, TINY_LLAVA

import tokeneng

INPUTS = load_file(REFERENCE / "inputs.safetensors")
OFFICIAL = load_file(REFERENCE / "paint_pai.safetensors") | load_file(REFERENCE / "baselines.safetensors")
RUNS = {
    "paint": ("paint", {}, "guided_scores"),
    "paint_gamma_1": ("paint", {"gamma": 1, "boost_first_token": True}, "logits"),
    "pai": ("pai", {}, "guided_scores"),
    "vcd": ("vcd", {}, "scores"),
    "dola": ("dola", {}, "scores"),
    "spin": ("spin", {"ratio": 0.75}, "logits"),
    "fastv": ("fastv", {}, "logits"),
}


def export(tmp_path, method, **settings):
    return load(tokeneng.export(TINY_LLAVA, method, tmp_path / "out", preset="paper", settings=settings))


def generate(model):
    return model.generate(
        **INPUTS, max_new_tokens=24, output_scores=True, output_logits=True, return_dict_in_generate=True
    )


@pytest.mark.parametrize("run", RUNS)
def test_tokens_logits_and_scores(tmp_path, run):
    method, settings, key = RUNS[run]
    output = generate(export(tmp_path, method, **settings))
    assert output.sequences[0, -24:].tolist() == OFFICIAL[f"{run}.tokens"].tolist()
    assert_close(torch.cat(output.logits), OFFICIAL[f"{run}.logits"])
    assert_close(scores(output), OFFICIAL[f"{run}.{key}"])


def test_paint_token_sets(tmp_path):
    model = export(tmp_path, "paint")
    local, summary = model.current_method().select(model.read_images(**INPUTS)[0][0])
    assert local.nonzero()[:, 0].tolist() == sorted(OFFICIAL["paint.local_tokens"].tolist())
    assert summary.nonzero()[:, 0].tolist() == sorted(OFFICIAL["paint.summary_tokens"].tolist())


@pytest.mark.parametrize("method", ["paint", "pai", "seeme"])
def test_disabled_is_the_stock_model(tmp_path, method):
    model = export(tmp_path, method)
    with model.mitigation_disabled():
        assert_close(scores(generate(model)), OFFICIAL["stock.logits"])


@pytest.mark.parametrize(("method", "cut", "kept"), [("seeme", 3, 28 + 54), ("fastv", 2, 288)])
def test_caches_are_shorter_from_the_cut_on(tmp_path, method, cut, kept):
    cache = cache_of(generate(export(tmp_path, method)))
    assert [layer.keys.shape[2] for layer in cache.layers] == [631] * cut + [631 - 576 + kept] * (8 - cut)
