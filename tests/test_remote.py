"""`caption` and `check` with --server: against `serve` with real weights, and against a scripted server."""

import json
import math
import re
import shutil
import signal
import subprocess
import sys
import threading
import time
from functools import partial
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import pytest
import torch
from support import assert_refused, cli
from test_captioning import rows_of
from test_serving import served
from tiny import photo

import tokeneng
from tokeneng.inference import remote
from tokeneng.modeling.chat import encode_chat
from tokeneng.modeling.photos import open_photo

KEY = "a-key-for-tests"
STALL = 0  # In place of a status.
CAPTION = "A dog sleeps on the floor beside a giraffe. A cat is here."


def entry(token, **others):
    listed = [{"token": word, "logprob": math.log(share), "bytes": None} for word, share in others.items()]
    return {"token": token, "logprob": listed[0]["logprob"], "bytes": None, "top_logprobs": listed}


class Scripted(BaseHTTPRequestHandler):
    def reply_to(self, body):
        image, text = body["messages"][0]["content"]
        assert image["type"] == "image_url" and self.path == "/v1/chat/completions"
        if "yes or no" not in text["text"]:
            tokens = re.findall(r" ?\w+|\.", f" {CAPTION}")
            return CAPTION, [entry(t, **{t: 0.5, **({".": 0.1} if t == " beside" else {})}) for t in tokens]
        if self.server.evades and self.server.evades in text["text"]:
            return "Well", [entry("Well", Well=1)]
        if "giraffe" in text["text"] or "document" in text["text"]:
            return "No", [entry(" No", **{" No": 0.99, " Maybe": 0.001})]
        return "Yes", [entry("Yes", Yes=0.6, yes=0.2, No=0.1)]

    def do_POST(self):
        server = self.server
        body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        with server.lock:
            server.busy += 1
            server.most = max(server.most, server.busy)
            status = server.statuses.pop(0) if server.statuses else 200
        if status == STALL:
            server.stalls.set()
            server.released.wait(60)
            server.busy -= 1
            return
        time.sleep(0.01)
        text, entries = self.reply_to(body)
        choice = {"index": 0, "message": {"role": "assistant", "content": text}, "finish_reason": "stop"}
        reply = {"choices": [choice | {"logprobs": {"content": entries} if server.has_logprobs else None}]}
        content = json.dumps(reply if status == 200 else {"error": {"message": self.headers["Authorization"]}}).encode()
        with server.lock:
            server.busy -= 1
        self.send_response(status)
        for name, value in {"Content-Type": "application/json", "Content-Length": len(content)}.items():
            self.send_header(name, value)
        self.send_header("retry-after-ms", "1")
        self.end_headers()
        self.wfile.write(content)

    def log_message(self, *_):
        pass


@pytest.fixture
def server(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("OPENAI_API_KEY", KEY)
    Path("photos").mkdir()
    for index in range(7):
        photo(index).save(f"photos/{index}.png")
    with ThreadingHTTPServer(("127.0.0.1", 0), Scripted) as running:
        vars(running).update(lock=threading.Lock(), busy=0, most=0, statuses=[], has_logprobs=True, evades=False)
        vars(running).update(stalls=threading.Event(), released=threading.Event())
        running.options = ["--server", f"127.0.0.1:{running.server_port}", "--model", "any", "--images", "photos"]
        threading.Thread(target=running.serve_forever, args=[0.01], daemon=True).start()
        yield running
        running.released.set()
        running.shutdown()


def test_captions_are_checked_by_log_probabilities(server):
    server.statuses = [429, 503]
    assert "7 rows" in cli("caption", *server.options, "-o", "rows.jsonl", "--batch-size", 3, "--report").stdout
    assert 1 < server.most <= 3
    for row in rows_of("rows.jsonl"):
        assert (row["text"], row["untrimmed"]) == ("A dog sleeps on the floor. A cat is here.", CAPTION)
        found = {thing["name"]: (thing["confidence"], thing["kept"]) for thing in row["things"]}
        assert found == {"dog": (0.8, True), "giraffe": (0.0005, False), "cat": (0.8, True)}  # Odds of 8 x 0.5.
    assert not any(KEY.encode() in path.read_bytes() for path in Path().rglob("*") if path.is_file())
    assert_refused(cli("caption", *server.options, "-o", "rows.jsonl", "--model", "other"), "their weights")
    assert_refused(cli("caption", *server.options, "-o", "rows.jsonl", "--threshold", 1), "their settings")

    given = {
        "Brown dog sleeping.": "Brown dog sleeping.",
        "A giraffe is here. The giraffe is tall.": "A giraffe is here.",
    }
    Path("given.csv").write_text("\n".join(["image,caption", *(f"0.png,{text}" for text in given)]))
    cli("check", *server.options, "--captions", "given.csv", "-o", "terse.jsonl")
    assert {row["untrimmed"]: row["text"] for row in rows_of("terse.jsonl") if row["things"]} == given

    cli("check", *server.options, "--captions", "rows.jsonl", "-o", "again.jsonl", "--threshold", 3)
    assert {(row["text"], row["checked"]) for row in rows_of("again.jsonl")} == {("A dog sleeps on the floor.", True)}


def test_faults_of_the_server_end_the_job_and_leave_no_rows(server):
    command = ["caption", *server.options, "-o", "rows.jsonl", "--batch-size", 1]
    server.has_logprobs = False
    assert_refused(cli(*command), "no log-probabilities")
    server.has_logprobs = True
    server.statuses = [401]
    assert_refused(cli(*command), "Bearer ***", "OPENAI_API_KEY")
    server.statuses = [200, 400, *[200] * 5, *[500] * 20]
    assert_refused(cli(*command), "500")
    assert [bool(row["error"]) for row in rows_of("rows.jsonl")] == [True, False]
    server.statuses = []
    server.evades = "Is"
    assert_refused(cli(*command), "neither yes nor no")
    server.evades = "giraffe"
    cli(*command)
    assert [row["text"] for row in rows_of("rows.jsonl") if "neither yes nor no" in (row["error"] or "")] == [""] * 5
    assert_refused(cli(*command, "--dtype", "float32"), "--dtype is for an export")
    assert_refused(cli(*command, "folder"), "either an export")


def test_ctrl_c_does_not_wait_for_a_stalled_server(server):
    server.statuses = [200, STALL]
    command = [sys.executable, "-m", "tokeneng", "caption", *server.options, "-o", "rows.jsonl", "--batch-size", "1"]
    listen = partial(signal.signal, signal.SIGINT, signal.default_int_handler)  # A background job ignores it.
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True, preexec_fn=listen) as run:
        assert server.stalls.wait(60)
        run.send_signal(signal.SIGINT)
        assert "Aborted" in run.stderr.read()
    assert server.busy == 1


@pytest.mark.parametrize(
    "given", ["localhost:8000", "http://localhost:8000/", " http://localhost:8000/v1/chat/completions"]
)
def test_addresses_as_people_type_them(given):
    assert remote.base_url(given) == "http://localhost:8000/v1"


def test_through_serve_with_real_weights(data, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("photos").mkdir()
    path = Path(shutil.copy(sorted((data / "coco" / "dev" / "images").iterdir())[3], "photos"))
    Path("given.csv").write_text(f"image,caption\n{path.name},The photo is in colour. There is a giraffe in it.")
    folder = tokeneng.export("smolvlm-256m", "check", "mine", longest_edge=512)
    with served(folder, "--dtype", "float32") as client:
        server = {"server": str(client.base_url), "model": "mine"}
        tokeneng.caption(images="photos", output="theirs.jsonl", max_new_tokens=48, **server)
        tokeneng.caption(images="photos", output="ours.jsonl", max_new_tokens=48, threshold=99, **server)
        tokeneng.check(images="photos", captions="given.csv", output="checked.jsonl", **server)
        assert client.with_options(default_headers={"Host": "localhost"}).models.list().data
        with pytest.raises(Exception, match="answers only as localhost"):
            client.with_options(default_headers={"Host": "other.invalid"}).models.list()
    (theirs,), (ours,), (checked,) = map(rows_of, ("theirs.jsonl", "ours.jsonl", "checked.jsonl"))
    assert theirs["things"] and theirs["untrimmed"] == ours["untrimmed"]
    assert [t["confidence"] for t in ours["things"]] == pytest.approx(
        [t["confidence"] for t in theirs["things"]], abs=0.01
    )

    model, processor = tokeneng.load(folder, dtype="float32", device="cpu")

    @torch.no_grad()
    def odds(question, opening, *replies):
        inputs = encode_chat(processor, [open_photo(path)], question)
        ids = torch.tensor([inputs["input_ids"][0].tolist() + processor.tokenizer.encode(opening)])
        logits = model(**inputs | {"input_ids": ids, "attention_mask": None}).logits[0, -1]
        yes, no = (logits[processor.tokenizer.encode(words)].logsumexp(0) for words in replies)
        return yes - no

    seen = odds("Is there a giraffe in the image? Answer yes or no.", "", " Yes yes", " No no")
    counted = odds("How many giraffes are there? Answer with a number.", " ", "123456789", "0")
    assert checked["text"] == "The photo is in colour."
    assert checked["things"][0]["confidence"] == pytest.approx(float((seen + counted - 4).sigmoid()), abs=2e-4)
