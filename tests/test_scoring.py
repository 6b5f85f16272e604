"""The scorers against the official ones' figures, and the files that people give them."""

import json

import openpyxl
import pytest
from support import assert_refused, cli

import tokeneng
from tokeneng.evaluation.benchmarks import open_benchmark
from tokeneng.evaluation.benchmarks.mentions import Lexicon
from tokeneng.evaluation.benchmarks.mme import Mme
from tokeneng.evaluation.benchmarks.pope import Pope
from tokeneng.evaluation.benchmarks.replies import plain_reading


def expected(data, name):
    return json.loads((data / name / "expected.json").read_text())


def test_chair(data):
    for name, official in expected(data, "chair")["files"].items():
        options = ["--truth", data / "chair" / "ground_truth.json", "--synonyms", data / "chair" / "synonyms.txt"]
        found = json.loads(cli("score", "chair", "--answers", data / "chair" / name, *options, "--json").stdout)
        for ours, theirs in {"chair_s": "CHAIRs", "chair_i": "CHAIRi", "recall": "Recall", "f1": "F1"}.items():
            assert found[ours] == pytest.approx(100 * official[theirs], abs=0.5)
        assert found["length"] == pytest.approx(official["Len"], abs=0.5)
        assert found["looping"] == pytest.approx(100 * official["degeneracy"]["looping"])


def test_chair_truth_from_cocos_annotations(data):
    opened = open_benchmark("chair", data / "coco" / "test", data / "chair" / "synonyms.txt")
    official = json.loads((data / "coco" / "test" / "chair_ground_truth.json").read_text())
    assert {key: sorted(item.truth) for key, item in opened.by_key.items()} == official


def test_pope(data):
    official, truth = expected(data, "pope"), data / "pope" / "coco_pope_random.json"
    for name, figures in official["files"].items():
        found = tokeneng.score("pope", data / "pope" / name, truth)
        assert found["missing"] == 3000 - figures["n"]
        assert [found[key] / 100 for key in ("accuracy", "precision", "recall", "f1", "yes_ratio")] == pytest.approx(
            [figures[key] for key in ("acc", "precision", "recall", "f1", "yes_ratio")]
        )
    pope = Pope([truth])
    assert all(pope.parse(case["answer"]) == case["official"] for case in official["parser_cases"])
    assert_refused(
        cli("score", "pope", "--answers", data / "pope" / name, "--truth", data / "pope" / "coco_pope_popular.json"),
        "matching split",
    )


def test_mme(data):
    official, found = expected(data, "mme"), tokeneng.score("mme", data / "mme" / "LaVIN", data / "mme" / "questions")
    wanted = {task: figures["score"] for task, figures in official["tasks"].items()}
    wanted |= {group: official[group] for group in ("perception", "cognition")}
    wanted["unparsed"] = sum(figures["other_num"] for figures in official["tasks"].values())
    assert {name: found[name] for name in wanted} == pytest.approx(wanted)
    assert all((Mme([]).parse(case["answer"]) or "other") == case["official"] for case in official["parser_cases"])


def test_amber(data, tmp_path):
    official, truth = expected(data, "amber"), data / "amber" / "annotations.json"
    found = tokeneng.score("amber", data / "amber" / "responses_generative_llava.json", truth)
    for name, value in official["responses_generative_llava.json"]["official"]["generative"].items():
        assert found[name.lower()] == pytest.approx(value, abs=0.5)
    files = {"responses_discriminative_SYNTHETIC.json": data / "amber" / "responses_discriminative_SYNTHETIC.json"}
    for word in ("Yes", "No"):
        files[f"constant_{word}_on_all_14216"] = tmp_path / word
        (tmp_path / word).write_text(json.dumps([{"id": index, "response": word} for index in range(1005, 15221)]))
    for name, path in files.items():
        found = tokeneng.score("amber", path, truth)
        for dimension, figures in official[name].items():
            prefix = "" if dimension == "overall" else f"{dimension}_"
            assert {key: found[prefix + key.lower()] for key in figures} == figures


def test_mentions(synonyms):
    text = "Two puppies and a baby cat eat hot dogs near a Toilet seat; nobody cares about the seat."
    assert [(m.name, text[m.start : m.stop]) for m in Lexicon(synonyms).read(text)[0]] == [
        ("dog", "puppies"),
        ("cat", "baby cat"),
        ("hot dog", "hot dogs"),
        ("toilet", "Toilet seat"),
    ]


def test_the_word_list_is_checked_by_its_hash(tmp_path, synonyms, monkeypatch):
    from tokeneng.evaluation.benchmarks import mentions

    monkeypatch.setattr("huggingface_hub.constants.HF_ASSETS_CACHE", tmp_path)
    monkeypatch.setattr(mentions, "SYNONYMS_URL", synonyms.as_uri())
    with pytest.raises(OSError, match="wrong hash"):
        Lexicon(None)
    monkeypatch.setattr(mentions, "SYNONYMS_SHA256", mentions.hashlib.sha256(synonyms.read_bytes()).hexdigest())
    assert "puppy" in Lexicon(None).names
    monkeypatch.setattr(mentions, "SYNONYMS_URL", (tmp_path / "gone").as_uri())
    assert "puppy" in Lexicon(None).names


def test_problem_answers_are_counted(tmp_path):
    questions = [{"question_id": n, "image": "a.jpg", "text": f"Is it {n}?", "label": "yes"} for n in range(4)]
    answers = [
        {"question_id": 2, "text": "Hard to say"},
        {"question_id": 0, "text": ""},
        {"question_id": 1, "text": "No"},
    ]
    for name, rows in {"truth": questions, "answers": answers, "twice": answers * 2}.items():
        (tmp_path / name).write_text("\n".join(map(json.dumps, rows)))
    found = tokeneng.score("pope", tmp_path / "answers", tmp_path / "truth")
    assert [found[key] for key in ("empty", "unparsed", "missing", "answered")] == [1, 1, 1, 3]
    assert_refused(
        cli("score", "pope", "--answers", tmp_path / "twice", "--truth", tmp_path / "truth"), "line 4", "second time"
    )


@pytest.mark.parametrize(
    "text",
    [
        'image,question,answer\na.jpg,"A cat, or not?",yes\nb.jpg,A dog?,no\n',
        "\ufeffMy questions;;\r\n\r\nFile Name;Question;LABEL\r\n"
        "a.jpg;A cat, or not?;TRUE\r\n;;\r\nb.jpg; A dog? ;No.\r\n",
        "label\timage\tnote\tquestion\n1\ta.jpg\t\tA cat, or not?\n0\tb.jpg\tx\tA dog?",
        '{"Image": "a.jpg", "text": "A cat, or not?", "label": true}\n\n'
        '{"image": "b.jpg", "text": "A dog?", "label": "N"}',
        '{"rows": [{"image": "a.jpg", "question": "A cat, or not?", "answer": "Yes"},\n'
        '{"image": "b.jpg", "question": "A dog?", "answer": "no"}]}',
    ],
)
def test_questions_as_people_save_them(tmp_path, text):
    (tmp_path / "file").write_bytes(text.encode())
    items = [
        (item.image, item.prompt.split(" Answer")[0], item.truth)
        for item in open_benchmark("custom", tmp_path / "file").items
    ]
    assert items == [("a.jpg", "A cat, or not?", "yes"), ("b.jpg", "A dog?", "no")]


@pytest.mark.parametrize(
    "text",
    [
        'image,objects\na.jpg,"cat, Puppies; fire pit"\nb.jpg,\n',
        "image,objects\na.jpg,cat dog; fire pit\nb.jpg,\n",
        "image,objects\na.jpg,cat,dog,fire pit\nb.jpg,\n",
        "Image;Object\na.jpg;cat\na.jpg;dog\na.jpg;fire_pit\nb.jpg;\n",
        '{"image": "a.jpg", "objects": ["cat", "dog", "fire pit"]}\n{"image": "b.jpg", "objects": []}',
        '{"a.jpg": ["cat", "dog", "fire pit"], "b.jpg": []}',
        '{"a.jpg": {"cat": 1, "dog": 2, "fire pit": true, "car": 0}, "b.jpg": null}',
        '{"a.jpg": [{"label": "cat", "box": [1, 2]}, {"label": "dog"}, {"label": "fire pit"}], "b.jpg": []}',
        'image,Object 1,Object 2,Object 3,note\n="a.jpg",cat,dog,fire\xa0pit,x\nb.jpg,N/A,-,,y\n',
        "image,prompt,objects\na.jpg,Hi,['cat' 'dog' 'fire pit']\nb.jpg,Hi,\"{'cat': 0}\"\n",
        'image,object_0,object_1\na.jpg,"cat, no car, dog",fire pit\nb.jpg,,\n',
        "image,object,present\na.jpg,cat,x\na.jpg,dog,x\na.jpg,fire pit,yes\nb.jpg,dog,\nb.jpg,cat,no\n",
        "image,object,count\na.jpg,cat,1\na.jpg,dog,2\na.jpg,fire pit,1\nb.jpg,dog,0\n",
    ],
)
def test_objects_as_people_save_them(tmp_path, synonyms, text):
    (tmp_path / "file").write_text(text)
    opened = open_benchmark("custom", tmp_path / "file", synonyms)
    assert {item.image: item.truth for item in opened.items} == {"a.jpg": {"cat", "dog", "fire pit"}, "b.jpg": set()}
    assert opened.invented(opened.items[1], "Two fire pits.") == [(4, 13)]


@pytest.mark.parametrize(
    ("content", "words"),
    [
        (b"a.jpg,A cat?,yes", "no header"),
        (b"image,question,answer\na.jpg,A cat?,maybe", "line 2 has the label 'maybe'"),
        (b"image,question,answer\na.jpg,A cat, or not?,yes", "line 2 has more cells"),
        (b"image,question,answer\n", "no rows"),
        (b"image,objects\na.jpg,#NAME?", "line 2 has '#NAME"),
        (b"image,objects\na.jpg,17", "'17' in place of an object"),
        (b'{"a.jpg": ["cat"], "a.jpg": ["dog"]}', "'a.jpg' two values"),
        ("image,question,answer\na.jpg,A cat?,yes".encode("utf-16"), "Save it as UTF-8"),
        (b'{"image": "a.jpg", "question": "A?", "label": "no"}\n{"image": ', "line 2 is not valid JSON"),
    ],
)
def test_unclear_files_name_the_cause(tmp_path, content, words):
    (tmp_path / "file").write_bytes(content)
    with pytest.raises(ValueError, match=words):
        open_benchmark("custom", tmp_path / "file")


def test_answers_are_never_paired_by_a_guess(tmp_path):
    (tmp_path / "truth").write_text("id,image,question,label\n7.0,a.jpg,A cat?,yes\n8.0,a.jpg,A dog?,no")

    def score(*rows):
        (tmp_path / "answers").write_text("\n".join(["```json", *map(json.dumps, rows), "```"]))
        return tokeneng.score("pope", tmp_path / "answers", tmp_path / "truth")

    assert score({"id": 8, "answer": "No"}, {"id": 7, "answer": "Yes"})["accuracy"] == 100
    assert score({"answer": "Yes"}, {"answer": "NO"})["unparsed"] == 1
    for row, words in [
        ({"answer": "No"}, "cannot pair"),
        ({"id": 8, "answer": False}, "not text"),
        ({"id": 8, "text": "A dog?"}, "in place of"),
    ]:
        with pytest.raises(ValueError, match=words):
            score(row)


QUESTIONS = [("a.jpg", "dog", "yes"), ("a.jpg", "car", "no"), ("b.jpg", "dog", "yes"), ("b.jpg", "bowl", "no")]
REPLIES = ["Yes", "Yes, there is.", "No", "Yes"]  # One is right.
HARNESSES = {
    "VLMEvalKit": lambda n, i, q, label, r: {"index": n, "question": q, "answer": label, "prediction": r},
    "LLaVA": lambda n, i, q, label, r: {"question_id": n, "prompt": q, "text": r, "model_id": "x"},
    "POPE": lambda n, i, q, label, r: {"question": q, "answer": r},
    "PAI": lambda n, i, q, label, r: {"label": int(label == "yes"), "ans": r, "question": q, "file_path": f"/x/{i}"},
    "the truth, filled in": lambda n, i, q, label, r: {"image": i, "text": q, "label": label, "answer": r},
    "LLaMA-Factory": lambda n, i, q, label, r: {"prompt": q, "predict": r, "label": label},
    "lmms-eval": lambda n, i, q, label, r: {
        "doc": {"question_id": 1, "question": q, "answer": label, "image_source": i[:-4]},
        "target": label,
        "resps": [[r]],
        "filtered_resps": [r],
    },
}


@pytest.fixture
def score_rows(tmp_path):
    rows = [(n, image, f"Is there a {thing}?", label) for n, (image, thing, label) in enumerate(QUESTIONS, 1)]
    (tmp_path / "truth").write_text(
        "question_id,image,text,label\n" + "".join("{},{},{},{}\n".format(*r) for r in rows)
    )

    def score(form, order=1, name="answers", benchmark="pope"):
        written = [form(*row, reply) for row, reply in zip(rows, REPLIES, strict=True)][::order]
        if name.endswith("xlsx"):
            book = openpyxl.Workbook()
            for cells in (written[0], *(row.values() for row in written)):
                book.active.append(list(cells))
            book.save(tmp_path / name)
        else:
            (tmp_path / name).write_text("\n".join(map(json.dumps, written)))
        return tokeneng.score(benchmark, tmp_path / name, tmp_path / "truth")["accuracy"]

    return score


@pytest.mark.parametrize("harness", HARNESSES)
def test_results_as_harnesses_write_them(score_rows, harness):
    assert score_rows(HARNESSES[harness]) == score_rows(HARNESSES[harness], benchmark="custom") == 25
    if harness == "VLMEvalKit":
        assert score_rows(HARNESSES[harness], name="answers.xlsx") == 25
    if harness in ("VLMEvalKit", "LLaVA", "PAI", "lmms-eval"):
        assert score_rows(HARNESSES[harness], order=-1) == 25


@pytest.mark.parametrize(
    ("form", "words"),
    [
        (lambda n, i, q, label, r: {"id": n, "answer": label, "text": r}, "`answer` and `text`"),
        (lambda n, i, q, label, r: {"id": n, "answer": label, "my_model": r}, "`answer` and `my_model`"),
        (lambda n, i, q, label, r: {"id": n, "answer": label, "result": "There is none."}, "`answer` and `result`"),
        (lambda n, i, q, label, r: {"id": n, "text": f"{q} Be brief.", "result": r}, "`text` and `result`"),
        (lambda n, i, q, label, r: {"id": n, "answer": r, "image": "z.jpg"}, "matching split"),
        (lambda n, i, q, label, r: {"id": n, "pred": label, "response": r}, "`pred` and `response`"),
        (lambda n, i, q, label, r: {"id": n, "said": r}, "no column of answers among id, said"),
        (lambda n, i, q, label, r: {"id": n, "answer": r, "image": "a.jpg"}, "matching split"),
        (lambda n, i, q, label, r: {"id": n, "answer": r, "label": "no"}, "matching split"),
        (lambda n, i, q, label, r: {"id": n, "pred": [r, r]}, "not text"),
    ],
)
def test_no_column_is_guessed_at(score_rows, form, words):
    with pytest.raises(ValueError, match=words):
        score_rows(form)


@pytest.mark.parametrize(
    ("reply", "expected"),
    [
        *((reply, "yes") for reply in ["Yes.", "**Yes**, it's not big", "Answer: yes", "There is a dog, not a cat"]),
        *((reply, "yes") for reply in ["There is no cat, but there is a dog.", "A dog that is not on a leash."]),
        *((reply, "no") for reply in ["No", "There is no dog.", "I don’t see a dog.", "There is not.", "No dog."]),
        *((reply, "no") for reply in ["The dog is not visible.", "There is a cat, but no dog."]),
        *((reply, None) for reply in ["I don't know", "Not sure.", "No idea", "I cannot tell if there is a dog."]),
        *((reply, None) for reply in ["Yes and no", "There is no cat.", "Sorry, I can't help.", "Is there a dog?"]),
        *((reply, None) for reply in ["", "Nothing", "yes/no", "I doubt there is a dog.", "There is a hot dog."]),
        *((reply, None) for reply in ["I cannot see the image.", "No image was provided.", "No one can tell."]),
        *((reply, "no") for reply in ["The dog is absent.", "The image lacks a dog.", "A cat instead of a dog."]),
        *((reply, "no") for reply in ["As for a dog, there is none.", "<think>A dog?</think> No", "<s> No</s>", "0"]),
        *((reply, "no") for reply in ["USER: A dog? ASSISTANT: No", "Sorry, there is no dog.", "So the answer is no."]),
        *((reply, "yes") for reply in ["Based on the image, yes.", "True", "A: Yes", "There are two dogs."]),
        ("There is a cat with no collar next to a dog.", "yes"),
    ],
)
def test_replies_are_read_by_their_sense(reply, expected):
    assert plain_reading(reply, "Is there a dog in the image? Answer in one word.") == expected


@pytest.mark.parametrize(
    "text",
    [
        'image_id\tcaption\n7\t"Stop" by a cat\n8\t"A dog\n',
        '{"7": "A cat.", "8": "A dog."}',
        '{"sentences": [{"image_id": 7, "caption": "A cat."}, {"image_id": 8, "caption": "A dog"}], "metrics": [1]}',
        "image,caption,prediction\n/x/val2014/COCO_val2014_000000000007.jpg,A car,A cat\n"
        "val2017/000000000008.jpg,A car,A dog",
    ],
)
def test_captions_as_people_save_them(tmp_path, synonyms, text):
    (tmp_path / "truth").write_text('{"7": ["cat"], "8": ["cat"]}')
    (tmp_path / "answers").write_text(text)
    found = tokeneng.score("chair", tmp_path / "answers", tmp_path / "truth", synonyms=synonyms)
    assert (found["answered"], found["chair_s"]) == (2, 50)


def test_two_images_with_one_number_stay_two(tmp_path):
    (tmp_path / "truth").write_text("image,objects\n01,cat\n1,dog")
    (tmp_path / "answers").write_text("image,caption\n01,A cat.\n1,A cat.")
    assert tokeneng.score("custom", tmp_path / "answers", tmp_path / "truth")["chair_s"] == 50
