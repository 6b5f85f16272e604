"""On CUDA, every pair gives what it gives on a CPU. Nothing here runs without a GPU."""

import pytest
import torch
from support import ONE, ROWS, STEPS, assert_close, load

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="There is no CUDA device")


@pytest.fixture(autouse=True)
def whole_float32(monkeypatch):
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)


def on_gpu(case, *rows, model=None, **options):
    inputs = {name: value.cuda() for name, value in case.encode(*rows).items()}
    return (model or load(case.folder).cuda()).generate(**inputs, **STEPS | options)


@pytest.mark.parametrize("options", [{}, {"num_beams": 2}], ids=["greedy", "beams"])
def test_scores(case, options):
    found, expected = on_gpu(case, *ROWS, **options), case.generate(*ROWS, **options)
    assert_close(torch.stack(found.scores).cpu(), torch.stack(expected.scores), 1e-3)


def test_compiled_steps(llava_case):
    model = load(llava_case.folder).cuda()
    for row in (ONE, ROWS[2], ONE):
        found = on_gpu(llava_case, row, model=model, cache_implementation="static")
        assert_close(torch.stack(found.scores).cpu(), torch.stack(llava_case.generate(row).scores), 1e-3)


@pytest.mark.parametrize("method", ["check", "seeme+check"])
@pytest.mark.parametrize("family", ["llava", "idefics3", "qwen2_5_vl", "qwen3_5"])
def test_the_self_check(make_case, family, method):
    if (family, method) == ("qwen3_5", "seeme+check"):
        method = "pai+check"
    case = make_case(family, method)
    script = case.model.spelling.encode(" There is a dog here. A cat sleeps on a bed.")
    start = case.encode(ONE)["input_ids"].shape[1]

    def dictate(ids, scores):
        return scores.index_fill(1, ids.new_tensor([script[ids.shape[1] - start]]), 1e4)

    options = {"check": True, "logits_processor": [dictate], "max_new_tokens": len(script)}
    found, expected = (output.reviews[0] for output in (on_gpu(case, ONE, **options), case.generate(**options)))
    assert len(found.things) == 3
    assert [thing.odds for thing in found.things] == pytest.approx([thing.odds for thing in expected.things], abs=1e-3)
