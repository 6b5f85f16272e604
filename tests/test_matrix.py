"""Every method on every family, used as any transformers model is. docs/compatibility.md lists these tests."""

import copy
import logging
import pickle
import threading
import warnings
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from support import ONE, ROWS, STEPS, assert_close, cache_of, load, scores, with_ids
from tiny import photo
from transformers import DynamicCache, StaticCache, TextIteratorStreamer

VISION_MODULES = ["model.vision_tower", "model.vision_model", "model.multi_modal_projector", "model.visual"]


def test_greedy(any_case):
    for row in ROWS:
        output = any_case.generate(row)
        assert_close(scores(output), any_case.expected(output.sequences[0], row))


def test_disabled(case):
    with case.model.mitigation_disabled():
        output = case.generate(*ROWS)
    assert_close(torch.stack(output.scores), torch.stack(case.generate(*ROWS, model=case.stock).scores))
    assert (scores(case.generate()) - scores(output)).abs().max() > 1e-2


def test_padded_batch(case):
    batch = case.generate(*ROWS)
    for index, row in enumerate(ROWS):
        assert_close(scores(batch, index), scores(case.generate(row)))


def test_sampling(case):
    torch.manual_seed(0)
    rows, length = [ROWS[2], ONE], case.encode(ONE)["input_ids"].shape[1]
    output = case.generate(*rows, do_sample=True, temperature=2.0, top_k=0, num_return_sequences=2)
    for index in (2, 3):
        assert_close(scores(output, index), case.expected(output.sequences[index, -length - 5 :]) / 2)


def test_beam_search(case):
    beams = {"num_beams": 3, "num_return_sequences": 2, "length_penalty": 0.0}
    batch = case.generate(*ROWS, **beams)
    for index, row in enumerate(ROWS):
        alone = case.generate(row, **beams)
        assert batch.sequences[2 * index : 2 * index + 2, -5:].tolist() == alone.sequences[:, -5:].tolist()
        assert_close(batch.sequences_scores[2 * index : 2 * index + 2], alone.sequences_scores)
        # Each beam's scores are those of its own tokens, up to the constant by which log-probabilities differ.
        steps = torch.stack([step[beam] for step, beam in zip(alone.scores, alone.beam_indices[1], strict=False)])
        assert_close(steps.log_softmax(-1), case.expected(alone.sequences[1], row).log_softmax(-1))


def test_streaming(llava_case):
    streamer = TextIteratorStreamer(llava_case.processor.tokenizer, skip_prompt=True)
    llava_case.generate(streamer=streamer)
    assert "".join(streamer) == llava_case.processor.decode(llava_case.generate().sequences[0, -5:])


def test_own_processors_and_criteria(llava_case):
    seen = []

    def record(input_ids, given):
        seen.append(given[0].clone())
        return given

    def after_three(input_ids, _):
        return torch.tensor([len(seen) == 3])

    output = llava_case.generate(logits_processor=[record], stopping_criteria=[after_three], repetition_penalty=1.5)
    expected, prompt = llava_case.expected(output.sequences[0])[0], output.sequences[0, :-3]
    expected[prompt] = torch.where(expected[prompt] < 0, expected[prompt] * 1.5, expected[prompt] / 1.5)
    assert len(output.scores) == 3
    assert_close(seen[0], expected)
    only = llava_case.generate(prefix_allowed_tokens_fn=lambda *_: [300, 301])
    assert set(only.sequences[0, -5:].tolist()) <= {300, 301}


@pytest.mark.parametrize("new_images", [[], [photo(5, 64, 32)]], ids=["text", "image"])
@pytest.mark.parametrize("first", [ONE, ROWS[1]], ids=["after-image", "after-text"])
def test_second_turn(case, first, new_images):
    turn = case.generate(first)
    extra = case.encode(("and this?", new_images), add_special_tokens=False)
    ids, start = torch.cat([turn.sequences, extra["input_ids"]], dim=1), turn.sequences.shape[1] - 1
    images, inputs = first[1] + new_images, {"input_ids": ids, "attention_mask": torch.ones_like(ids)}
    everything = case.encode(("", images))
    resendable = not (case.family == "llava_onevision" and len(images) > 1)  # It tiles only an image that is alone.
    for pixels in (extra, everything)[: 1 + resendable]:
        output = case.model.generate(**pixels | inputs, past_key_values=copy.deepcopy(cache_of(turn)), **STEPS)
        prompts = [(0, start - 4), (start, ids.shape[1])]
        assert_close(scores(output), case.plain().follow(output.sequences[0], images, prompts))
    if resendable:
        resent = case.model.generate(**everything | inputs, **STEPS)
        assert_close(scores(resent), case.plain().follow(resent.sequences[0], images, [(0, ids.shape[1])]))


def test_batched_second_turn(case):
    def second_turn(rows, lengths):
        """Each row's first answer ends after its number of tokens, and is then padded."""
        inputs = case.encode(*rows)
        start = inputs["input_ids"].shape[1]
        stop = [lambda ids, _: ids.shape[1] - start >= torch.tensor(lengths)]
        turn = case.generate(*rows, stopping_criteria=stop, eos_token_id=383)
        extra = torch.tensor([[270, 271, 272]] * len(rows))
        answered = torch.arange(max(lengths)) < torch.tensor(lengths)[:, None]
        ids, mask = torch.cat([turn.sequences, extra], 1), torch.cat([inputs["attention_mask"], answered, extra > 0], 1)
        return case.model.generate(ids, attention_mask=mask, past_key_values=cache_of(turn), **STEPS)

    if case.model.is_recurrent:
        with pytest.raises(ValueError, match="cannot forget the padding"):
            second_turn([ONE, ROWS[2]], [2, 5])
        return
    batch = second_turn([ONE, ROWS[2]], [2, 5])
    assert_close(scores(batch, 1), scores(second_turn([ROWS[2]], [5])))
    # The short answer's last token is in the cache as a generated one.
    sequence, end = batch.sequences[0], case.encode(ONE)["input_ids"].shape[1]
    sequence = torch.cat([sequence[-13 - end : -11], sequence[-8:]])
    assert_close(scores(batch), case.plain().follow(sequence, ONE[1], [(0, end), (end + 2, end + 5)]))


@pytest.mark.parametrize("static", [False, True])
def test_resumed_answer(llava_case, static):
    cache = StaticCache(config=llava_case.model.config.text_config, max_cache_len=90) if static else DynamicCache()
    start = llava_case.generate(past_key_values=cache, max_new_tokens=2).sequences
    rest = llava_case.model.generate(start, past_key_values=cache, **STEPS | {"max_new_tokens": 140})
    assert_close(scores(rest), scores(llava_case.generate(max_new_tokens=142))[2:])


def test_threads(llava_case):
    barrier = threading.Barrier(3)

    def in_step(input_ids, given):
        barrier.wait(timeout=60)
        return given

    def answer(job, **options):
        if job == 1:
            with llava_case.model.mitigation_disabled():
                return scores(llava_case.generate(ONE, **options))
        return scores(llava_case.generate(ROWS[job], **options))

    with ThreadPoolExecutor(3) as pool:
        together = list(pool.map(lambda job: answer(job, logits_processor=[in_step]), range(3)))
    assert_close(together, [answer(job) for job in range(3)])


def test_labels(case):
    inputs, answers = case.encode(ONE), torch.tensor([[[300, 301, 302]], [[300, 280, 281]]])
    prompt, results = inputs["input_ids"], []
    for answer in answers:
        ids, labels = torch.cat([prompt, answer], 1), torch.cat([torch.full_like(prompt, -100), answer], 1)
        output = case.model(**inputs | {"input_ids": ids, "attention_mask": torch.ones_like(ids)}, labels=labels)
        assert output.logits.shape[:2] == ids.shape
        assert_close(output.loss, torch.nn.functional.cross_entropy(output.logits[0, -4:-1], answer[0]))
        results.append(output.logits[0, :-2])
    assert_close(*results)  # An answer steers no earlier logits.
    if case.method in ("seeme", "fastv"):
        assert_close(results[0][-2:], case.expected(ids[0, :-1]))
        dropped = (results[0] == 0).all(-1)[: prompt.shape[1]]
        assert dropped.any() and (prompt[0, dropped] == case.model.config.image_token_id).all()
    else:
        assert_close(results[0], case.stock(**with_ids(inputs, ids, case.model)).logits[0, :-2])


def test_right_padded_training_batch(case):
    model, inputs = load(case.folder).train(), case.encode(*ROWS, padding_side="right")
    model.gradient_checkpointing_enable()
    output = model(**inputs)
    for index, row in enumerate(ROWS):
        real = inputs["attention_mask"][index].bool()
        assert_close(output.logits[index, real], case.model(**case.encode(row)).logits[0])
    output.logits.square().mean().backward()
    assert model.text_decoder.layers[1].self_attn.q_proj.weight.grad.abs().sum() > 0


def test_inner_model(case):
    inputs = case.encode(*ROWS)
    model = copy.deepcopy(case.model)
    if case.family == "mplug_owl2":  # Its `model` is the decoder itself.
        with pytest.raises(ValueError, match="The decoder alone"):
            model.model(inputs["input_ids"])
    else:
        assert_close(model.lm_head(model.model(**inputs).last_hidden_state), case.model(**inputs).logits)


def test_pickling(case):
    model = pickle.loads(pickle.dumps(load(case.folder)))
    assert_close(scores(case.generate(model=model)), scores(case.generate()))


def test_own_decoding_loop(llava_case):
    expected = llava_case.generate(output_logits=True)
    output = llava_case.model(**llava_case.encode(ONE))
    for token, logits in zip(expected.sequences[0, -5:], expected.logits, strict=True):
        assert_close(output.logits[:, -1], logits)
        output = llava_case.model(token.view(1, 1), past_key_values=cache_of(output))


def test_hidden_states_and_attentions(llava_case):
    inputs = llava_case.encode(ONE) | {"output_hidden_states": True, "output_attentions": True}
    ours, stock = llava_case.model(**inputs), llava_case.stock(**inputs)
    assert (len(ours.hidden_states), len(ours.attentions)) == (5, 4)
    assert_close(ours.attentions[0], stock.attentions[0])
    assert_close(ours.hidden_states[1][:, :-1], stock.hidden_states[1][:, :-1])


def test_eager_and_sdpa(case):
    model, expected = load(case.folder, attn_implementation="eager"), scores(case.generate(*ROWS))
    for switch in ("eager", "sdpa", "eager"):
        model.set_attn_implementation(switch)
        assert model.config.text_config._attn_implementation == switch
        assert_close(scores(case.generate(*ROWS, model=model)), expected)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
def test_half_precision(case, dtype):
    output = case.generate(*ROWS, model=load(case.folder, dtype=dtype), output_logits=True)
    assert not torch.stack(output.scores).isnan().any()

    def follow(ids, given):
        return torch.full_like(given, -1e4).scatter(1, output.sequences[:, ids.shape[1], None], 0)

    exact = case.generate(*ROWS, output_logits=True, logits_processor=[follow])
    errors = (torch.stack(output.logits) - torch.stack(exact.logits)).square().mean(dim=(0, 2)).sqrt()
    limits = torch.full((3,), 0.08 if dtype == torch.bfloat16 else 0.01)
    if case.method in ("seeme", "fastv", "spin", "paint"):  # Rounding can change which tokens or heads are chosen.
        limits[[0, 2]] = 0.5
    assert (errors < limits * torch.stack(exact.logits).std()).all(), errors


def test_offloading(case, tmp_path):
    memory = {"cpu": int(0.55 * case.model.get_memory_footprint())}
    model = load(case.folder, device_map="auto", max_memory=memory, offload_folder=tmp_path)
    assert set(model.hf_device_map.values()) == {"cpu", "disk"}
    assert_close(scores(case.generate(*ROWS, model=model)), scores(case.generate(*ROWS)))


@pytest.mark.parametrize("bits", [8, 4])
def test_bitsandbytes(case, bits):
    from transformers import BitsAndBytesConfig

    config = BitsAndBytesConfig(**{f"load_in_{bits}bit": True}, llm_int8_skip_modules=["lm_head", *VISION_MODULES])
    model = load(case.folder, quantization_config=config, device_map="cpu")
    assert f"{bits}bit" in type(model.text_decoder.layers[1].self_attn.q_proj).__name__
    output = case.generate(model=model, output_logits=True)
    with model.mitigation_disabled(), torch.no_grad():
        base = case.generate(model=model, output_logits=True)
        ours = model(**case.encode(ROWS[1])).logits
        if model.is_recurrent:  # Random recurrent layers blow rounding up, so the stock model is rounded alike.
            stock = type(case.stock).from_pretrained(case.source, quantization_config=config, device_map="cpu")
            assert torch.cosine_similarity(ours, stock(**case.encode(ROWS[1])).logits, dim=-1).mean() > 0.99
        else:
            assert torch.cosine_similarity(ours, case.model(**case.encode(ROWS[1])).logits, dim=-1).mean() > 0.8
    assert torch.cat(output.logits).isfinite().all() and (scores(output) - scores(base)).abs().max() > 1e-2


def test_peft_adapter(case, tmp_path):
    from peft import LoraConfig, PeftModel, get_peft_model

    torch.manual_seed(0)
    config = LoraConfig(r=2, target_modules=["q_proj", "o_proj", "up_proj"], init_lora_weights=False)
    trained = get_peft_model(copy.deepcopy(case.stock), config)
    trained.save_pretrained(tmp_path)
    output, plain = case.generate(model=PeftModel.from_pretrained(load(case.folder), tmp_path)), case.plain()
    plain.__init__(trained.merge_and_unload(), case.processor, case.method, case.settings)
    assert_close(scores(output), plain.follow(output.sequences[0], ONE[1], [(0, output.sequences.shape[1] - 5)]))
    assert (scores(output) - scores(case.generate())).nan_to_num().abs().max() > 1e-2


def test_save_and_reload(case, tmp_path):
    case.model.save_pretrained(tmp_path)
    assert len(list(tmp_path.glob("modeling_*.py"))) == 1
    assert_close(scores(case.generate(model=load(tmp_path))), scores(case.generate()), 0)


def test_without_a_cache(llava_case):
    assert_close(scores(llava_case.generate(use_cache=False)), scores(llava_case.generate()), 0)


def test_static_cache(case):
    for rows, options in ((ROWS, {}), ([ONE], {}), ([ONE], {"num_beams": 2})):
        static, dynamic = (
            case.generate(*rows, cache_implementation="static", **options),
            case.generate(*rows, **options),
        )
        assert_close(static.scores, dynamic.scores)


def test_compiled_decode_step(llava_case):
    from transformers import CompileConfig

    torch.compiler.reset()
    graphs, model = [], load(llava_case.folder)
    config = CompileConfig(fullgraph=True, backend=lambda graph, _, **__: graphs.append(graph) or graph, mode=None)
    config._compile_all_devices = True
    for row in (ONE, ("another question", [photo(9)])):
        compiled = llava_case.generate(row, model=model, cache_implementation="static", compile_config=config)
        assert_close(scores(compiled), scores(llava_case.generate(row)))
    assert len(graphs) == 1
    assert not {"item", "tolist", "nonzero"} & {str(node.target) for node in graphs[0].graph.nodes}


def test_many_questions(case):
    prompts, images = ["is it red?", "is it a very large dog?", "why", "why"], ROWS[2][1]
    outputs, layer, lengths = [], case.model.text_decoder.layers[0], []
    hook = layer.register_forward_pre_hook(lambda _, args: lengths.append(args[0].shape[:2].numel()))
    record = [lambda _, given: outputs.append(given.clone()) or given]
    answers = case.model.ask(
        case.processor, images, prompts, max_new_tokens=5, eos_token_id=None, logits_processor=record
    )
    hook.remove()
    for index, prompt in enumerate(prompts):
        content = [*({"type": "image", "image": image} for image in images), {"type": "text", "text": prompt}]
        options = {"add_generation_prompt": True, "tokenize": True, "return_dict": True, "return_tensors": "pt"}
        inputs = case.processor.apply_chat_template([{"role": "user", "content": content}], **options)
        alone = case.model.generate(**inputs, **STEPS)
        assert_close(torch.stack(outputs)[:, index], scores(alone))
        assert answers[index] == case.processor.decode(alone.sequences[0, -5:], skip_special_tokens=True).strip()
    assert (
        (inputs["input_ids"] == case.model.config.image_token_id).sum() < lengths[0] < 2 * inputs["input_ids"].shape[1]
    )  # One row read the images.


def test_no_warnings(case, caplog, monkeypatch):
    def logged(call):
        logging.Logger.warning_once.cache_clear()
        caplog.clear()
        with warnings.catch_warnings(action="error"), caplog.at_level(logging.WARNING, "transformers"):
            call()
        return set(caplog.messages)

    monkeypatch.setattr(logging.getLogger("transformers"), "propagate", True)
    family = next(parent for parent in type(case.model).__mro__ if parent.__name__.startswith("Mitigated"))
    inputs = case.encode(ONE)
    stock = logged(family.config_class)  # In transformers 5.17.0 the stock Idefics3 config warns of its own defaults.
    if case.model.is_recurrent:  # The stock layers warn that they lack their optional kernels.
        stock |= logged(lambda: case.stock.generate(**inputs, max_new_tokens=3))
    assert logged(lambda: load(case.folder).generate(**inputs, max_new_tokens=3)) <= stock


def step_on_a_disabled_cache(case, inputs):
    with case.model.mitigation_disabled():
        cache = cache_of(case.model(**inputs))
    case.model(inputs["input_ids"][:, :1], past_key_values=cache)


REFUSED = {
    "disabled-cache": step_on_a_disabled_cache,
    "no-pictures": lambda case, x: case.model.generate(x["input_ids"], pictures=[[]], max_new_tokens=1),
    "prefill_chunk_size": lambda case, x: case.generate(prefill_chunk_size=8),
    "assistant_model": lambda case, x: case.generate(assistant_model=case.stock),
    "prompt_lookup_num_tokens": lambda case, x: case.generate(prompt_lookup_num_tokens=2),
    "inputs_embeds": lambda case, x: case.model.generate(inputs_embeds=torch.zeros(1, 3, 64)),
    "inputs_embeds-forward": lambda case, x: case.model(inputs_embeds=torch.zeros(1, 3, 64)),
    "flex_attention": lambda case, x: load(case.folder, attn_implementation="flex_attention"),
    "flash_attention_2": lambda case, x: load(case.folder, attn_implementation="flash_attention_2"),
    "quantized": lambda case, x: case.generate(cache_implementation="quantized"),
    "paged": lambda case, x: case.generate(cache_implementation="paged"),
    "custom_generate": lambda case, x: case.generate(custom_generate=lambda *_, **__: None),
    "guidance_scale": lambda case, x: case.generate(guidance_scale=2.0),
    "decoder": lambda case, x: case.model.text_decoder(x["input_ids"]),
    "crop": lambda case, x: cache_of(case.model(**x)).crop(-1),
    "stock-cache": lambda case, x: case.model(x["input_ids"][:, :1], past_key_values=cache_of(case.stock(**x))),
    "4D-mask": lambda case, x: case.model(**x | {"attention_mask": x["attention_mask"][:, None, None]}),
    "packed-rows": lambda case, x: case.model(**x, position_ids=torch.arange(x["input_ids"].shape[1])[None] % 9),
    "missing-image": lambda case, x: case.model.generate(x["input_ids"], max_new_tokens=1),
}


MESSAGES = {
    "disabled-cache": "filled without the mitigation",
    "no-pictures": "`pictures` do not match",
    "prefill_chunk_size": "reads a prompt whole",
    "assistant_model": "cannot follow assisted_generation",
    "prompt_lookup_num_tokens": "cannot follow assisted_generation",
    "inputs_embeds": "cannot follow `inputs_embeds`",
    "inputs_embeds-forward": "cannot follow `inputs_embeds`",
    "flex_attention": "does not support .*flex",
    "flash_attention_2": "does not support Flash Attention",
    "quantized": "'dynamic' or 'static' only",
    "paged": "custom or paged decoding",
    "custom_generate": "custom or paged decoding",
    "guidance_scale": "reads a prompt whole",
    "decoder": "The decoder alone would skip",
    "crop": "cannot be cropped",
    "stock-cache": "filled without the mitigation",
    "4D-mask": "Pass a 2D `attention_mask`",
    "packed-rows": "`position_ids` start again",
    "missing-image": "image tokens, but its images give 0",
}


@pytest.mark.parametrize("use", REFUSED)
def test_refused(llava_case, use):
    with pytest.raises(ValueError, match=MESSAGES[use]):
        REFUSED[use](llava_case, llava_case.encode(ONE))


def test_vllm_back_end_is_refused(case):
    assert not case.model.is_backend_compatible()
