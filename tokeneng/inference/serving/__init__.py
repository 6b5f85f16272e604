"""`tokeneng serve`."""

import ipaddress
import os
import socket
import sys
from importlib.util import find_spec
from pathlib import Path

from ...modeling.check.judging import JUDGE_SETTINGS
from ..answering import check_batch_size
from ..identity import FINGERPRINT, WeightHashes, digest, export_identity
from ..locating import locate, pick_runtime


def listen(host: str, port: int, has_key: bool) -> socket.socket:
    try:
        family, *_, address = min(socket.getaddrinfo(host or None, port, flags=socket.AI_PASSIVE))
        if not (has_key or ipaddress.ip_address(address[0]).is_loopback):
            raise ValueError(f"Other machines can reach {host}, so it needs an API key. Set TOKENENG_API_KEY.")
        return socket.create_server(address, family=family)
    except OSError as error:
        raise OSError(f"Cannot listen on {host}:{port} ({error.strerror}). Change --host or --port.") from None


def serve(
    checkpoint: str | Path,
    *,
    host: str = "127.0.0.1",
    port: int = 8000,
    api_key: str | None = None,
    batch_size: int = 8,
    runtime: str | None = None,
    longest_edge: int | None = None,
    dtype: str | None = None,
    device: str | None = None,
    trust_remote_code: bool = False,
    revision: str | None = None,
) -> None:
    """Answer OpenAI's chat completions with an export, until the process is interrupted."""
    if not (find_spec("aiohttp") and find_spec("pydantic")):
        raise ImportError("serve needs aiohttp and pydantic. Install tokeneng with its extra [serve].")
    from .app import Service
    from .batching import Worker

    key = (api_key or os.environ.get("TOKENENG_API_KEY", "")).strip()
    check_batch_size(batch_size)
    with listen(host, port, bool(key)) as listener:
        folder = locate(checkpoint, trust_remote_code, revision)
        worker: Worker
        if is_onnx := pick_runtime(runtime, folder, dtype) == "onnx":
            from .onnx_worker import OnnxWorker

            worker = OnnxWorker(folder, longest_edge, device)
        else:
            from ..engine import Engine
            from .torch_worker import TorchWorker

            worker = TorchWorker(Engine(batch_size, longest_edge, device, dtype), folder)
        name = folder.resolve().name if Path(checkpoint).expanduser().is_dir() else str(checkpoint)
        identity = export_identity(folder, WeightHashes(None), is_onnx)
        marks = {
            "system_fingerprint": FINGERPRINT + digest(identity, longest_edge, dtype),
            "thresholds": {key: value for key, value in identity["settings"].items() if key in JUDGE_SETTINGS},
        }
        address, port, *_ = listener.getsockname()
        place = f"[{address}]" if ":" in address else address
        print(f"Serving {name} at http://{place}:{port}/v1", file=sys.stderr, flush=True)
        Service(worker, name, marks, key).run(listener)
