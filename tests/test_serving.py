"""`serve`, through the official client."""

import base64
import contextlib
import http.client
import io
import json
import os
import random
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from urllib.parse import urlsplit

import openai
import pytest
import torch
from PIL import Image
from support import assert_refused, cli
from test_check import DESCRIBE, NAMES, TEXT, stock_odds
from tiny import photo

import tokeneng
from tokeneng.inference.engine import Engine
from tokeneng.inference.serving.app import QUEUE
from tokeneng.inference.serving.batching import Batcher
from tokeneng.inference.serving.completion import Completion
from tokeneng.inference.serving.protocol import BODY_BYTES, parse_request
from tokeneng.inference.serving.torch_worker import TorchWorker
from tokeneng.modeling.chat import encode_chat

KEY = "a-key-for-tests"


def image_part(image):
    buffer = io.BytesIO()
    image.save(buffer, "png")
    return image_url(f"data:image/png;base64,{base64.b64encode(buffer.getvalue()).decode()}")


def image_url(url):
    return {"type": "image_url", "image_url": {"url": url}}


def turn(text, *images):
    return [{"role": "user", "content": [*map(image_part, images), {"type": "text", "text": text}]}]


@contextlib.contextmanager
def served(folder, *options, key=""):
    command = [sys.executable, "-m", "tokeneng", "serve", folder, "--port", "0", *options]
    environment = os.environ | {"TOKENENG_API_KEY": key}
    with (
        subprocess.Popen(command, stderr=subprocess.PIPE, text=True, env=environment) as run,
        ThreadPoolExecutor() as pool,
    ):
        try:
            url = next(line for line in run.stderr if line.startswith("Serving")).split()[-1]
            log = pool.submit(run.stderr.read)
            with openai.OpenAI(base_url=url, api_key=key or "none", max_retries=0, timeout=120) as client:
                yield client
        finally:
            run.terminate()
    assert (log.result(), run.returncode) == ("", 0)


def connect(client):
    return http.client.HTTPConnection(urlsplit(str(client.base_url)).netloc, timeout=60)


def post(client, body, **headers):
    with contextlib.closing(connect(client)) as connection:
        headers = {"Content-Type": "application/json", "Authorization": f"Bearer {KEY}"} | headers
        connection.request(
            "POST", "/v1/chat/completions", body if isinstance(body, bytes) else json.dumps(body), headers
        )
        response = connection.getresponse()
        return response.status, response.read().decode()


def bad_requests():
    """Each with its status, and words of its message."""

    def user(*parts):
        return {"messages": [{"role": "user", "content": list(parts)}]}

    plain = {"messages": turn("what?")}
    torn = image_part(photo(0))["image_url"]["url"][:202]
    return [
        (b"{", 400, "Invalid JSON"),
        (b"[]", 400, "object"),
        ({}, 400, "messages"),
        (plain | {"model": "other"}, 404, "only the model"),
        (plain | {"max_tokens": 0}, 400, "max_tokens"),
        (plain | {"max_tokens": 10**9}, 400, "context has room"),
        (plain | {"n": 2}, 400, "n:"),
        (plain | {"tools": [{"type": "function"}]}, 400, "tools"),
        (plain | {"check": True}, 400, "no self-check"),
        ({"messages": turn("<image>")}, 400, "The prompt holds"),
        ({"messages": turn("a" * 600_000)}, 400, "characters"),
        ({"messages": turn("what?", *[photo(0)] * 9)}, 400, "8 images"),
        ({"messages": turn("what?", Image.new("1", (9000, 9000)))}, 400, "pixels"),
        (user(image_url("photos/cat.png")), 400, "reads no path"),
        (user(image_url("data:image/png;base64,AAAA")), 400, "cannot be read"),
        (user(image_url(torn)), 400, "cannot be read"),
        (user(image_url(torn)) | {"stream": True}, 400, "cannot be read"),
    ]


def test_a_server_with_a_key(make_case):
    """One process serves all of this, since starting one takes seconds."""
    case = make_case("idefics3", "paint")
    with served(case.folder, "--dtype", "float32", key=KEY) as client:
        assert [model.id for model in client.models.list()] == [client.models.retrieve("paint").id]
        check_replies(case, client)
        check_limits(client)
        check_mixed_requests(case, client)
        assert_refused(cli("serve", case.folder, "--port", client.base_url.port), "Cannot listen", "--port")


def check_replies(case, client):
    def ask(**options):
        return client.chat.completions.create(model="paint", messages=turn("what?", photo(0)), **options)

    inputs = encode_chat(case.processor, [photo(0)], "what?")
    output = case.model.generate(**inputs, max_new_tokens=12, output_logits=True, return_dict_in_generate=True)
    tokens = output.sequences[0, -12:]
    reply = ask(max_tokens=12, logprobs=True, top_logprobs=3)
    (choice,) = reply.choices
    text = choice.message.content
    assert (text, choice.finish_reason, reply.things) == (case.processor.decode(tokens).strip(), "length", [])
    assert (reply.usage.prompt_tokens, reply.usage.completion_tokens) == (inputs["input_ids"].shape[1], 12)
    expected = torch.cat(output.logits).log_softmax(-1)
    for entry, token, own in zip(choice.logprobs.content, tokens, expected, strict=True):
        found = [entry.logprob, *(other.logprob for other in entry.top_logprobs)]
        assert found == pytest.approx([float(own[token]), *own.topk(3).values.tolist()], abs=1e-4)

    *chunks, last = ask(max_completion_tokens=12, stream=True, logprobs=True, stream_options={"include_usage": True})
    assert "".join(chunk.choices[0].delta.content for chunk in chunks) == text and last.usage == reply.usage
    assert sum(len(chunk.choices[0].logprobs.content) for chunk in chunks) == 12
    sampled = [ask(max_tokens=12, temperature=1.5, seed=seed).choices[0].message.content for seed in (1, 1, 2)]
    assert sampled[0] == sampled[1] != sampled[2]


def check_limits(client):
    for body, status, words in bad_requests():
        found, said = post(client, body)
        assert found == status and words in json.loads(said)["error"]["message"], said
    plain = {"messages": turn("what?"), "max_tokens": 1}
    assert post(client, plain, Authorization="Bearer other")[0] == 401
    assert post(client, plain, **{"Content-Type": "text/plain"})[0] == 415
    assert post(client, b"{", **{"Content-Length": str(BODY_BYTES + 1)})[0] == 413

    def wait_for(status):
        assert any(post(client, plain)[0] == status or time.sleep(0.05) for _ in range(400))

    unfinished = [connect(client) for _ in range(QUEUE + 8)]
    for connection in unfinished:
        headers = {"Content-Type": "application/json", "Content-Length": "99", "Authorization": f"Bearer {KEY}"}
        connection.request("POST", "/v1/chat/completions", b"{", headers)
    wait_for(429)
    for connection in unfinished:
        connection.close()
    wait_for(200)


def check_mixed_requests(case, client):
    questions = [("what?", [photo(0)]), ("no image here", []), ("compare these two", [photo(1, 30, 90), photo(2)])]
    expected = {
        (index, count): case.model.ask(case.processor, images, [text], max_new_tokens=count)[0]
        for index, (text, images) in enumerate(questions)
        for count in (2, 7, 20)
    }
    bad = [request for request in bad_requests() if len(str(request)) < 10_000]

    def send(seed):
        rng = random.Random(seed)
        (index, count), text = rng.choice(list(expected.items()))
        body = {"model": "paint", "messages": turn(questions[index][0], *questions[index][1]), "max_tokens": count}
        kind = rng.choice(["plain", "plain", "stream", "malformed", "abandoned"])
        if kind == "malformed":
            body, status, _ = rng.choice(bad)
            assert post(client, body)[0] == status
        elif kind == "abandoned":
            with contextlib.closing(connect(client)) as connection:
                headers = {"Content-Type": "application/json", "Authorization": f"Bearer {KEY}"}
                connection.request("POST", "/v1/chat/completions", json.dumps(body | {"max_tokens": 99}), headers)
                time.sleep(rng.random() / 10)
        elif kind == "stream":
            chunks = client.chat.completions.create(**body, stream=True)
            assert "".join(chunk.choices[0].delta.content for chunk in chunks) == text
        else:
            assert client.chat.completions.create(**body).choices[0].message.content == text

    with ThreadPoolExecutor(8) as pool:
        list(pool.map(send, range(200)))


def test_other_addresses_need_a_key(make_case, monkeypatch):
    monkeypatch.delenv("TOKENENG_API_KEY", raising=False)
    for host in ("0.0.0.0", ""):
        assert_refused(cli("serve", make_case("llava", "pai").folder, "--host", host), "needs an API key")


def waiting(worker, **body):
    """A completion, and the list that gets its pieces."""
    pieces = []
    body = {"messages": turn(DESCRIBE, photo(0))} | body
    return Completion(*parse_request(json.dumps(body)), worker.spelling, pieces.append), pieces


def dictating(worker, text):
    """Make every row write a text, whatever it is asked."""
    script = worker.spelling.encode(f" {text}") + [2]
    generate = worker.model.generate

    def dictated(input_ids, **options):
        def allowed(_, ids):
            return [script[min(len(ids) - input_ids.shape[1], len(script) - 1)]]

        return generate(input_ids, prefix_allowed_tokens_fn=allowed, **options)

    worker.model.generate = dictated


def test_the_self_check_in_replies_and_streams(make_case, tmp_path):
    case = make_case("llava", "check")
    odds = stock_odds(case, [photo(0)])
    threshold = float(odds.sort().values[1:3].mean())
    folder = tokeneng.export(case.folder, output=tmp_path / "strict", settings={"threshold": threshold})
    worker = TorchWorker(Engine(8, None, "cpu", "float32"), folder)
    dictating(worker, TEXT)
    bodies = [{}, {"stream": True}, {"messages": turn("Tell a story.", photo(0))}, {"stop": "y. A d", "stream": True}]
    batch, pieces = zip(*(waiting(worker, **body) for body in bodies), strict=True)
    worker.run(batch)
    whole, streamed, story, stopped = ("".join(piece.text for piece in own) for own in pieces)
    assert whole == streamed and len(pieces[1]) > 2 and (story, stopped) == (TEXT, "It is da")
    assert [name in whole for name in NAMES] == (odds > threshold).tolist()
    assert [thing["odds"] for thing in batch[0].findings["things"]] == pytest.approx(odds.tolist(), abs=1e-3)
    assert [(one.findings["checked"], one.findings["untrimmed"]) for one in batch[::2]] == [(True, TEXT), (False, TEXT)]


def test_batches_and_rows_that_leave_them(make_case):
    worker = TorchWorker(Engine(3, None, "cpu", "float32"), make_case("llava", "pai").folder)
    dictating(worker, "A dog is here. " * 3)
    batcher = Batcher(worker)
    bodies = [{"max_tokens": 20}, {"max_tokens": 1}, {}, {"stream": True}, {}, {}]
    requests, pieces = zip(*(waiting(worker, **body) for body in bodies), strict=True)
    for request in requests:
        batcher.add(request)
    requests[2].abandon()
    batch = batcher.next_batch()
    assert (batch, batcher.next_batch()) == ([requests[0], *requests[3:5]], [requests[1]])

    requests[3].emit = lambda _: requests[3].abandon()
    rows = []
    worker.model.text_decoder.layers[0].register_forward_pre_hook(lambda _, args: rows.append(len(args[0])))
    worker.run(batch)
    assert rows[2] == 3 and rows[18] == 2 and rows[-1] == 1
    assert [(piece.text, piece.finish_reason) for piece in pieces[4]] == [("A dog is here. A dog is here.", "stop")]
    assert pieces[0][0].finish_reason == "length" and len(requests[0].tokens) == 20
