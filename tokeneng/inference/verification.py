"""`tokeneng verify`."""

import gc
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from ..cards import catalog
from ..checkpoint.config import base_config, exported_settings
from ..checkpoint.manifest import Manifest
from ..checkpoint.weights import weight_bytes
from ..exporter.export import scratch_export
from ..exporter.processing import LOADABLE
from ..exporter.standalone import weights_hash
from ..modeling.chat import encode_chat
from ..modeling.features.spelling import Spelling
from .answering import open_runner
from .locating import locate
from .trust import foreign_code

STEPS = 4
PROMPT = "Describe this image."
SENTENCE = " It is day. A dog is on a sofa."


def test_card() -> Image.Image:
    """A detailed image, wide enough to need few tiles."""
    bands = [
        Image.effect_mandelbrot((320, 80), (-2, -1, 1, 1), 30),
        Image.linear_gradient("L"),
        Image.radial_gradient("L"),
    ]
    return Image.merge("RGB", [band.resize((320, 80)) for band in bands])


def check_code(folder: Path, manifest: Manifest, trusted: bool) -> str:
    if not (foreign := ", ".join(foreign_code(folder, manifest))):
        return "all is as a release of tokeneng writes it"
    if not trusted:
        raise ValueError(
            f"{foreign} holds or names code that no release of tokeneng up to this one writes, so nothing was run. "
            "Replace it with `tokeneng export --model FOLDER`, or read it and pass --trust-remote-code."
        )
    return f"NOT CHECKED: {foreign} is not tokeneng's own, and ran only because of --trust-remote-code"


def generate_steps(model: Any, inputs: dict[str, Any]) -> Any:
    options = {"output_scores": True, "output_logits": True, "return_dict_in_generate": True}
    output = model.generate(**inputs, max_new_tokens=STEPS, do_sample=False, num_beams=1, eos_token_id=None, **options)
    return getattr(output, "untrimmed_sequences", output.sequences), output.scores, output.logits


def check_findings(model: Any, processor: Any, inputs: dict[str, Any]) -> str:
    """Make the model write a sentence, and see that the self-check asks about its things and obeys its threshold."""
    from .engine import Dictation

    script = Spelling(processor.tokenizer).encode(SENTENCE)
    dictate = Dictation([script], inputs["input_ids"].shape[1])
    options = {"max_new_tokens": len(script), "do_sample": False, "num_beams": 1, "return_dict_in_generate": True}
    model.config.mitigation = {"threshold": 1e6}
    (review,) = model.generate(**inputs, logits_processor=[dictate], check=True, **options).reviews
    if not (review.things and all(0 <= thing.confidence <= 1 and not thing.kept for thing in review.things)):
        raise ValueError("The self-check does not cut what the model denies. Export again.")
    return "it cuts what is denied; " + ", ".join(f"{t.name} has confidence {t.confidence:.2f}" for t in review.things)


def score_changes(name: str, ours: Any, base: Any, noise: float) -> str:
    change = (ours - base).abs()
    largest = float(change[change.isfinite()].max()) if change.isfinite().any() else 0.0
    ruled_out = bool(change.isinf().any())
    if ours.isnan().any() or not (ruled_out or largest > max(1e-4, noise)):
        raise ValueError(f"{name} does not change the scores, or makes them NaN. Export with other settings.")
    return f"{name} moves scores by up to {largest:.2g}" + ", and rules out unlikely tokens" * ruled_out


def stock_logits(folder: Path, family: str, inputs: dict[str, Any], sequence: Any, like: Any) -> Any:
    """What transformers' own class computes on the same files, for the last steps of a sequence."""
    import torch
    from torch.nn.functional import pad
    from transformers import CONFIG_MAPPING, AutoModelForImageTextToText

    config = CONFIG_MAPPING[family].from_dict(base_config(folder))
    model = AutoModelForImageTextToText.from_pretrained(
        folder, config=config, dtype=like.dtype, trust_remote_code=False
    )
    inputs = {name: value.to(like.dtype) if value.is_floating_point() else value for name, value in inputs.items()}
    added = sequence.shape[1] - 1 - inputs["input_ids"].shape[1]
    inputs |= {name: pad(value, (0, added)) for name, value in inputs.items() if name.endswith("token_type_ids")}
    inputs |= {"input_ids": sequence[:, :-1], "attention_mask": torch.ones_like(sequence[:, :-1])}
    if not hasattr(config, "quantization_config"):
        model.to(like.device)
    with torch.no_grad():
        return model(**inputs, logits_to_keep=STEPS).logits[0, -STEPS:].float()


def compare_onnx(folder: Path, inputs: dict[str, Any], answer: list[int], expected: Any, exact: bool) -> str:
    """Follow PyTorch's answer with the graphs, and measure the share of probability that moves."""
    import torch

    runner = open_runner(folder)
    steps = runner.scores({name: value.cpu().numpy() for name, value in inputs.items()}, answer, STEPS)
    found, expected = torch.stack([torch.from_numpy(step) for step in steps]).log_softmax(dim=-1), expected.cpu()
    gap = float((found.exp() - expected.exp()).abs().sum(dim=-1).mean() / 2)
    limit = 1e-3 if exact and runner.facts["precision"] == "float32" else 0.25  # Rounding moves tokens across the cut.
    if not gap <= limit:
        raise ValueError(f"The ONNX graphs' probabilities differ from PyTorch's by {gap:.2g}. Export again.")
    return f"the {runner.facts['precision']} graphs' probabilities equal PyTorch's within {gap:.1e}"


def run_checks(folder: Path, graphs: Path, manifest: Manifest, dtype: str | None, device: str | None) -> dict[str, str]:
    """Those that run the model in `folder`."""
    import torch
    from transformers import CONFIG_MAPPING, GenerationConfig

    from .loading import load

    # Float32 makes the comparisons sharp, where it is cheap.
    model, processor = load(folder, device=device, dtype=dtype or ("float32" if weight_bytes(folder) < 2e9 else None))
    checks = {"weights": "none is missing or unused"}
    model.generation_config = GenerationConfig()  # The checkpoint's own penalties and stops would blur the comparisons.
    inputs = {name: value.to(model.device) for name, value in encode_chat(processor, [test_card()], PROMPT).items()}
    answer, scores, logits = generate_steps(model, inputs)
    method = model.current_method()
    boosts = bool(method.steered) and bool(getattr(method.settings, "alpha", 0))
    with model.mitigation_disabled():
        sequence, base_scores, base_logits = generate_steps(model, inputs)
    if catalog.checks(manifest.method):
        checks["self-check"] = check_findings(model, processor, inputs)
    like = torch.empty(0, dtype=model.get_input_embeddings().weight.dtype, device=model.device)
    del model
    gc.collect()

    gap = 0.0
    if manifest.family in CONFIG_MAPPING:
        expected = stock_logits(folder, manifest.family, inputs, sequence, like)
        gap = float((torch.cat(base_logits) - expected).abs().max())
        if not gap <= (1e-4 if like.dtype == torch.float32 else 0.05) * max(1.0, float(expected.abs().max())):
            raise ValueError(
                f"With the method disabled, logits differ from the stock model's by {gap:.2g}. Export again."
            )
        checks["disabled"] = (
            f"logits equal the stock model's within {gap:.1e}, in {str(like.dtype).removeprefix('torch.')}"
        )
    else:
        checks["disabled"] = "not compared: transformers has no class of its own for this family"
    ours, base = (torch.cat(steps).log_softmax(dim=-1) for steps in (scores, base_scores))
    if first := catalog.first_method(manifest.method):
        checks["method"] = score_changes(first, ours, base, gap)
    if boosts and torch.equal(torch.cat(logits), torch.cat(base_logits)):  # Guidance alone would pass the check above.
        raise ValueError(f"{first}'s boost does not change the logits. Export with other settings.")
    if manifest.format == "onnx":
        checks["onnx"] = compare_onnx(graphs, inputs, answer[0, -STEPS:].tolist(), ours, like.dtype == torch.float32)
    return checks


def source_repo(manifest: Manifest) -> tuple[str | None, str | None]:
    origin = manifest.source.get("adapter", manifest.source)
    return origin.get("repo"), origin.get("commit")


def run_graphs(folder: Path) -> str:
    runner = open_runner(folder)
    if not np.isfinite(next(runner.scores(runner.encode([test_card()], PROMPT), [], 1)).max()):
        raise ValueError("The ONNX graphs give no finite scores. Export again.")
    return f"the {runner.facts['precision']} graphs run"


def compare_with_source(
    folder: Path, manifest: Manifest, source: str | Path | None, dtype: str | None, device: str | None
) -> dict[str, str]:
    """Export the source again for PyTorch, with today's code, and hold the graphs against that."""
    model, revision = (source, None) if source else source_repo(manifest)
    options = {"settings": exported_settings(folder), "longest_edge": manifest.longest_edge, "revision": revision}
    with scratch_export(model or "", manifest.method, None, **options) as twin:
        if weights_hash(twin) != manifest.source.get("weights_sha256"):
            raise ValueError(f"The graphs were made from other weights than {model}'s. Check --source.")
        checks = {"source": f"the graphs were made from the weights of {model}"}
        return checks | run_checks(twin, folder, manifest, dtype, device)


def verify(
    checkpoint: str | Path,
    *,
    source: str | Path | None = None,
    dtype: str | None = None,
    device: str | None = None,
    trust_remote_code: bool = False,
    revision: str | None = None,
) -> dict[str, Any]:
    """Prove that an export is whole and that its method runs. Returns each finding, or raises at the first failure."""
    folder = locate(checkpoint, trust_remote_code=True, revision=revision)  # Nothing runs before `check_code`.
    manifest = Manifest.read(folder)
    if manifest.family not in catalog.FAMILIES:
        raise ValueError(f"This tokeneng does not know the family '{manifest.family}'. Upgrade it.")
    catalog.method_name(manifest.method)
    manifest.check(folder)
    if strays := [p.name for p in folder.iterdir() if p.name not in manifest.files and LOADABLE.fullmatch(p.name)]:
        raise ValueError(f"{strays[0]} is not in the manifest, and can change what loads. Move it out of {folder}.")
    linked = sum("sha256" not in entry for entry in manifest.files.values())
    checks = {
        "files": f"{len(manifest.files)} match the manifest"
        + f", {linked} linked ones by size and header only" * bool(linked),
        "code": check_code(folder, manifest, trust_remote_code),
    }
    if not manifest.standalone:
        if source:
            raise ValueError("--source is for a standalone export, and this one has its weights. Leave it out.")
        checks |= run_checks(folder, folder, manifest, dtype, device)
    elif source or source_repo(manifest)[0]:
        checks |= compare_with_source(folder, manifest, source, dtype, device)
    else:
        checks["source"] = "NOT COMPARED: it was made from a folder. Name that with --source"
        checks["onnx"] = run_graphs(folder)
    return {"ok": True, "checks": checks}
