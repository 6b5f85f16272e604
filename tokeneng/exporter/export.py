"""`tokeneng export`."""

import logging
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING, Any

from ..cards import catalog
from ..cards.presets import choose_settings
from ..modeling.settings import unknown
from ..plumbing.files import read_json
from ..plumbing.scratch import scratch_folder
from .adapters import find_base
from .architecture import recognise
from .earlier import Earlier, read_earlier, read_replaced, report_choices
from .recipe import Placing, Recipe
from .refusals import check_config
from .shards import find_shards
from .source import ADAPTER, find_source
from .staging import staged

if TYPE_CHECKING:
    from .push import Pushed


def check_format(format: str | None, quantize: str | None, dtype: str | None) -> None:
    choices = {
        "format": (format, ["torch", "onnx"]),
        "--quantize": (quantize, ["int8"]),
        "dtype": (dtype, ["float32", "float16"]),
    }
    for what, (value, known) in choices.items():
        if value and value not in known:
            raise ValueError(unknown(what, value, known))
    if quantize and dtype == "float16":
        raise ValueError("Int8 graphs are for CPUs, and float16 ones for GPUs. Pass --quantize or --dtype, not both.")


def choose_precision(format: str | None, named: str | None, earlier: Earlier, method: str) -> str | None:
    """That of the ONNX graphs, or None for no graphs."""
    if format is None and earlier.precision:
        if "onnx" in catalog.method_facts(method)["formats"]:
            return named or earlier.precision
        logging.getLogger("tokeneng").warning("%s has no ONNX graphs, unlike the earlier export.", method)
    if format == "onnx":
        return named or "float32"
    if named:
        raise ValueError("--quantize and --dtype apply to ONNX graphs. Add --format onnx, or leave them out.")
    return None


def push_directly(recipe: Recipe, repo: str, **options: bool) -> Pushed:
    from .push import publish

    is_light = not (recipe.precision or recipe.rewrites_weights)  # Otherwise /tmp may have no room for the weights.
    with scratch_folder(None if is_light else Path.cwd()) as folder:
        manifest = recipe.write(folder, repo, "leave" if is_light else "copy")

        def locate(name: str) -> Path:
            return folder / name if (folder / name).exists() else recipe.source.path(name)

        return publish(manifest, locate, repo, **options)


def export(
    model: str | Path,
    method: str | None = None,
    output: str | Path | None = None,
    *,
    settings: Mapping[str, Any] | None = None,
    preset: str | Path | None = None,
    longest_edge: int | None = None,
    revision: str | None = None,
    link: bool = False,
    force: bool = False,
    format: str | None = None,
    quantize: str | None = None,
    dtype: str | None = None,
    standalone: bool = False,
    push_to_hub: str | None = None,
    public: bool = False,
    overwrite_repo: bool = False,
    dry_run: bool = False,
) -> "Path | Pushed":  # noqa: UP037  (Unquoted, `inspect.signature` would fail on a name that is imported late.)
    """Write a checkpoint with a method built in. Returns its folder, or with `push_to_hub` what `push` returns.

    `model` is an alias, a Hub id or a folder: a model, a PEFT adapter, or an earlier export whose choices are kept.
    `settings` override the `preset`, which is "default", "paper" or a file.
    """
    method = method and catalog.method_name(method)
    check_format(format, quantize, dtype)
    if not push_to_hub and (public or overwrite_repo or dry_run):
        raise ValueError("--public, --overwrite-repo and --dry-run concern a push. Add --push-to-hub REPO.")

    named = find_source(model, revision)
    adapter = named if ADAPTER in named.files else None
    source = find_base(adapter) if adapter else named
    if "config.json" not in source.files:
        raise ValueError(f"{source.name} has no config.json. Name a transformers checkpoint.")
    architecture = recognise(read_json(source.path("config.json")), source.name, source.folder)
    earlier = read_earlier(source)
    if earlier.standalone:
        raise ValueError(f"{source.name} is standalone, and has no weights to export. Name the model it was made from.")
    if not (method or earlier.method):
        raise ValueError(f"{named.name} is no earlier export, so it needs --method: {', '.join(catalog.METHODS)}.")
    method = catalog.method_name(method or str(earlier.method))

    name = earlier.manifest.source["name"] if earlier.manifest and not adapter else named.name
    target = Path(output or f"{Path(name).name}-{method.replace('+', '-')}").expanduser().resolve()
    is_local = bool(output or not push_to_hub)
    replaced = read_replaced(target, architecture) if force and is_local and source.folder != target else Earlier()
    choices = earlier if earlier.method else replaced
    precision = choose_precision(format, quantize or dtype, choices, method)
    if standalone and not precision:
        raise ValueError("--standalone keeps only ONNX graphs. Add --format onnx, or leave it out.")
    standalone = standalone or bool(precision and choices.standalone and not format)
    if standalone and source.folder == target:
        raise ValueError(f"--standalone would delete the PyTorch weights in {target}. Choose another --output.")
    if reason := catalog.refusal(method, architecture.family, "onnx" if precision else "torch"):
        raise ValueError(reason)
    check_config(architecture.config, source.name, onnx=bool(precision))
    kept = choices.settings_for(method)
    chosen = choose_settings(method, architecture.known, architecture.depth, preset, settings or {}, kept)
    edge = choices.longest_edge if longest_edge is None else longest_edge
    shards = find_shards(source)
    recipe = Recipe(source, architecture, chosen, shards, precision, edge, adapter, earlier.manifest, standalone)
    if link and recipe.rewrites_weights:
        raise ValueError(f"{named.name}'s weights need converting, so they cannot be linked. Leave out --link.")
    if precision:
        from .onnx import require_onnx

        require_onnx()

    pushing = {"public": public, "overwrite_repo": overwrite_repo, "dry_run": dry_run}
    if push_to_hub:
        from .push import check_destination, publish

        push_to_hub = check_destination(push_to_hub, recipe.source_repos, public, overwrite_repo)
        if not is_local:
            return push_directly(recipe, push_to_hub, **pushing)
    placing: Placing = "link" if link else "share" if source.folder == target else "copy"
    with staged(target, recipe.protected_folders(target), force) as folder:
        manifest = recipe.write(folder, push_to_hub or target.name, placing)
    unnamed = {key: value for key, value in replaced.settings.items() if key not in (settings or {})}
    report_choices(unnamed, {key: value for key, value in asdict(chosen).items() if key in kept})
    return publish(manifest, target.joinpath, push_to_hub, **pushing) if push_to_hub else target


@contextmanager
def scratch_export(model: str | Path, method: str, work: Path | None, **options: Any) -> Iterator[Path]:
    with scratch_folder(work) as scratch:
        folder = scratch / method
        try:
            export(model, method, folder, format="torch", link=True, **options)
        except OSError, ValueError:  # The weights are on another disk, or need converting.
            export(model, method, folder, format="torch", **options)
        yield folder
