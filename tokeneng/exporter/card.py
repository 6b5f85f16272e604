"""The model card of an export."""

import re
from collections.abc import Mapping
from dataclasses import fields
from typing import Any

import jinja2
import yaml

from ..cards import catalog
from ..cards.results import measured_text
from ..checkpoint.manifest import Manifest
from ..checkpoint.privacy import without_private
from ..modeling.settings import Settings
from .architecture import Architecture
from .source import Source

LICENCE_KEYS = ("license", "license_name", "license_link")
LLAMA2_NOTICE = (
    "Llama 2 is licensed under the LLAMA 2 Community License, Copyright (c) Meta Platforms, Inc. All Rights Reserved."
)


def as_text(text: object) -> str:
    """Keep somebody's text from being read as Markdown or HTML."""
    return re.sub(r"[^\w .,+-]|(?<![^\W_])_", lambda match: f"&#{ord(match[0])};", " ".join(str(text).split()))


def base_licence(source: Source) -> dict[str, str]:
    """The licence fields of the source's own card, or else those of the known repository."""
    text = source.path("README.md").read_text("utf-8-sig", "replace") if "README.md" in source.files else ""
    try:
        metadata = yaml.safe_load(match[1]) if (match := re.match(r"\s*---\n(.*?)\n---", text, re.DOTALL)) else {}
    except yaml.YAMLError:
        raise ValueError("The metadata atop the source's README.md is not valid YAML. Repair or remove it.") from None
    if isinstance(metadata, dict) and metadata.get("license"):
        return without_private({key: metadata[key] for key in LICENCE_KEYS if metadata.get(key)})
    known = [model for model in catalog.known_models().values() if model["repo"] == source.repo]
    return {"license": known[0]["license"]} if known else {}


def licence_text(licence: Mapping[str, str], source: Source, known: Mapping[str, Any]) -> str:
    if licence:
        title = licence.get("license_name", licence.get("license"))
        text = f"The weights keep the base model's licence: {as_text(title)}."
    else:
        text = "The source states no licence, so check the base model's terms before you share these weights."
        text += f" It has the sizes of {known['repo']}, whose licence is {known['license']}." if known else ""
    if names := source.licence_files():
        text += f" Its terms and notices are in {as_text(', '.join(names))}."
    return f"{text} {LLAMA2_NOTICE}" if (licence or known).get("license") == "llama2" else text


def render_card(
    manifest: Manifest, source: Source, architecture: Architecture, settings: Settings, checkpoint: str
) -> str:
    licence = base_licence(source)
    name, repo, commit = (manifest.source[key] for key in ("name", "repo", "commit"))
    onnx = manifest.format == "onnx"
    metadata: dict[str, Any] = {
        "library_name": "onnx" if manifest.standalone else "transformers",
        "pipeline_tag": "image-text-to-text",
        **licence,
        **({"base_model": repo} if repo else {}),
        "tags": ["tokeneng", *settings.method.split("+"), "hallucination-mitigation"],
    }
    metadata["tags"] += ["custom_code"] * (not manifest.standalone) + ["onnx"] * onnx
    link = f"[{as_text(name)}](https://huggingface.co/{repo}/tree/{commit})"
    environment = jinja2.Environment(trim_blocks=True, keep_trailing_newline=True, undefined=jinja2.StrictUndefined)
    environment.filters["as_text"] = as_text
    return environment.from_string((catalog.CARDS / "card.md").read_text(encoding="utf-8")).render(
        metadata=yaml.safe_dump(metadata, sort_keys=False).strip(),
        source=manifest.source,
        adapter=manifest.source.get("adapter"),
        base=link if repo else as_text(name),
        facts=catalog.method_facts(settings.method),
        layout=architecture.layout,
        is_unchanged=any(entry.get("from_source") for entry in manifest.files.values()),
        standalone=manifest.standalone,
        modeling_file="run_onnx.py" if manifest.standalone else architecture.modeling_file(settings.method),
        checkpoint=ascii(checkpoint).replace("`", r"\x60").replace("<", r"\x3c"),
        onnx=onnx,
        settings=[(item.name, getattr(settings, item.name), item.metadata["doc"]) for item in fields(settings)],
        measured=measured_text(None if "adapter" in manifest.source else repo, settings),
        licence=licence_text(licence, source, architecture.known),
    )
