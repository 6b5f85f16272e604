"""python -m benchmarks.serving: `serve` with eight clients against one, on SmolVLM-256M with the self-check."""

import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import click

import tokeneng
from tokeneng.inference.captioning import PROMPT
from tokeneng.inference.folders import list_images
from tokeneng.inference.remote import Server, data_url
from tokeneng.modeling.photos import open_photo

from .timing import print_table, seconds


def rate(server, photos, clients):
    """Captions a minute, and tokens a second. Each client sends its next photograph when it has its answer."""
    replies = []
    with ThreadPoolExecutor(clients) as pool:
        time = seconds(lambda: replies.extend(pool.map(lambda photo: server.complete(photo, PROMPT, 256), photos)))
    return 60 * len(photos) / time, sum(reply.usage.completion_tokens for reply in replies) / time


@click.command()
@click.option("--images", type=Path, required=True, help="A folder of 20 photographs or more.")
def main(images):
    """No photograph is sent twice, since the server would remember it."""
    photos = [data_url(open_photo(path), 640) for path in list_images(images)[:20]]
    with tempfile.TemporaryDirectory() as work:
        folder = tokeneng.export("smolvlm-256m", "check", Path(work, "export"), longest_edge=512)
        command = [sys.executable, "-m", "tokeneng", "serve", folder, "--port", "0"]
        with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as process:
            try:
                server = Server(next(line for line in process.stderr if "Serving" in line).split()[-1], folder.name)
                rates = {1: rate(server, photos[:4], 1), 8: rate(server, photos[4:], 8)}
            finally:
                process.terminate()
    rows = [[str(n), f"{a:.1f}", f"{a / rates[1][0]:.2f}x", f"{b:.0f}"] for n, (a, b) in rates.items()]
    print_table("serve", ["Clients", "Captions a minute", "Speed", "Tokens a second"], rows)


main()
