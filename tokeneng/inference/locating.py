"""Finding an export on disk or on the Hub."""

from pathlib import Path

from ..cards.catalog import checks
from ..checkpoint.config import exported_settings
from ..checkpoint.manifest import MANIFEST, Manifest
from ..exporter.source import hub_source, looks_like_hub_id
from ..modeling.settings import unknown
from ..plumbing.files import read_json

RUNTIMES = ("torch", "onnx")


def locate(checkpoint: str | Path, trust_remote_code: bool = False, revision: str | None = None) -> Path:
    """The folder of an export. One on the Hub is downloaded, if its code may run."""
    folder = Path(checkpoint).expanduser()
    if folder.is_dir():
        if not (folder / "config.json").is_file() or "mitigation" not in read_json(folder / "config.json"):
            raise ValueError(f"{checkpoint} is not a tokeneng export. Make one with `tokeneng export`.")
        return folder
    if folder.is_file():
        raise ValueError(f"{checkpoint} is a file, and an export is a folder. Give each file an option of its own.")
    if not isinstance(checkpoint, str) or not looks_like_hub_id(checkpoint):
        raise FileNotFoundError(
            f"{checkpoint} is neither a folder nor a Hub id. Make an export with `tokeneng export`."
        )
    if not trust_remote_code:
        raise ValueError(
            f"There is no folder {checkpoint}. If it is a Hub id, loading runs its code: "
            "read that, then pass --trust-remote-code."
        )
    source = hub_source(checkpoint, revision)
    if MANIFEST not in source.files:
        raise ValueError(f"{checkpoint} is not a tokeneng export: it has no {MANIFEST}. Export it first.")
    return source.download(list(Manifest.read(source.download([MANIFEST])).files))


def is_standalone(folder: Path) -> bool:
    return (folder / "run_onnx.py").is_file() and not any(folder.glob("modeling_*.py"))


def pick_runtime(runtime: str | None, folder: Path, dtype: str | None) -> str:
    """PyTorch, unless the export has only graphs."""
    runtime = runtime or ("onnx" if is_standalone(folder) else "torch")
    if runtime not in RUNTIMES:
        raise ValueError(unknown("runtime", runtime, RUNTIMES))
    if runtime == "torch" and is_standalone(folder):
        raise ValueError(f"{folder} has ONNX graphs alone, and this needs PyTorch. Export it without --standalone.")
    if runtime == "onnx" and dtype:
        raise ValueError("ONNX graphs have their dtype built in. Leave out --dtype, or use --runtime torch.")
    return runtime


def require_self_check(folder: Path, checkpoint: str | Path) -> None:
    if not checks(exported_settings(folder)["method"]):
        raise ValueError(f"{checkpoint} has no self-check. Export its base model with --method check.")
