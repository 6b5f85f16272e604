"""What a conversion gives, and the processor files that the converted families have in common."""

from pathlib import Path
from typing import Any

from ...plumbing.files import fill_in, read_json, replace_text, write_json
from ..source import Source

TEXT_KEYS = (
    "vocab_size",
    "hidden_size",
    "intermediate_size",
    "num_hidden_layers",
    "num_attention_heads",
    "hidden_act",
    "num_key_value_heads",
    "max_position_embeddings",
    "rms_norm_eps",
    "rope_theta",
    "rope_scaling",
)
CLIP_COLOURS = {"image_mean": [0.48145466, 0.4578275, 0.40821073], "image_std": [0.26862954, 0.26130258, 0.27577711]}
# Llama's token for the byte 0xFF, which no text holds. As the image placeholder, it leaves the vocabulary its size.
SPARE_TOKEN, SPARE_ID = "<0xFF>", 258
TEMPLATE = """\
{%- if messages[0]['role'] != 'system' %}{{ system }}{% endif %}
{%- for message in messages %}
    {%- if message['role'] != 'system' %}{{ message['role'].upper() + ': ' }}{% endif %}
    {%- if message['content'] is string %}{{ message['content'] }}{% else %}
        {%- for part in message['content'] if part['type'] == 'image' %}{{ image }}{% endfor %}
        {%- for part in message['content'] if part['type'] == 'text' %}{{ part['text'] }}{% endfor %}
    {%- endif %}
    {{- '</s>' if message['role'] == 'assistant' else ' ' }}
{%- endfor %}
{%- if add_generation_prompt %}{{ 'ASSISTANT:' }}{% endif %}"""


class Conversion:
    rewrites_weights = False
    tower: Source | None = None  # Where the vision tower comes from, if the source's own files may lack it.
    placeholder: str

    def __init__(self, config: dict[str, Any], folder: Path | None) -> None:
        text = {key: config[key] for key in TEXT_KEYS if config.get(key) is not None}
        self.config: dict[str, Any] = {
            "text_config": {"model_type": "llama", **text},
            "image_token_index": SPARE_ID,
            "tie_word_embeddings": config.get("tie_word_embeddings", False),
            "dtype": config.get("dtype") or config.get("torch_dtype"),
        }

    @staticmethod
    def applies(config: dict[str, Any]) -> bool:
        raise NotImplementedError

    def rename(self, key: str) -> str | None:
        """A weight's new name, or None to leave it out."""
        return key

    def write_processor(self, folder: Path) -> None:
        """Complete the processor's files, in a folder that holds the source's own."""
        raise NotImplementedError

    def write_tokenizer(self, folder: Path) -> None:
        """As in the authors' code, the text on each side of an image is tokenised by itself, with one BOS."""
        from tokenizers import Tokenizer, normalizers, processors
        from transformers import LlamaTokenizer

        if not any((folder / name).exists() for name in ("tokenizer.json", "tokenizer.model")):
            raise ValueError("The source has no tokenizer.model or tokenizer.json. Add its base model's to the folder.")
        tokenizer = LlamaTokenizer.from_pretrained(folder).backend_tokenizer
        if tokenizer.token_to_id(self.placeholder) not in range(self.config["text_config"].get("vocab_size", 32000)):
            tokenizer.save(str(folder / "tokenizer.json"))
            content = read_json(folder / "tokenizer.json")
            if SPARE_TOKEN not in content["model"]["vocab"]:
                raise ValueError("The source's tokenizer is not Llama's. Use a model with a Llama or Vicuna decoder.")
            content["model"]["vocab"][self.placeholder] = content["model"]["vocab"].pop(SPARE_TOKEN)
            content["added_tokens"] = [
                token for token in content["added_tokens"] if token["content"] != self.placeholder
            ]
            write_json(folder / "tokenizer.json", content)
            tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
        tokenizer.add_special_tokens([self.placeholder])
        tokenizer.normalizer = normalizers.Sequence([normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")])
        tokenizer.pre_tokenizer = None
        tokenizer.post_processor = processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", 1)])
        tokenizer.save(str(folder / "tokenizer.json"), pretty=False)
        self.config["image_token_index"] = tokenizer.token_to_id(self.placeholder)
        for name in ("tokenizer.model", "added_tokens.json", "special_tokens_map.json", "chat_template.json"):
            (folder / name).unlink(missing_ok=True)
        options = {"tokenizer_class": "PreTrainedTokenizerFast", "padding_side": "left", "bos_token": "<s>"}
        options |= {"eos_token": "</s>", "unk_token": "<unk>", "pad_token": "<unk>"}
        write_json(folder / "tokenizer_config.json", options)
        fill_in(folder / "generation_config.json", {"bos_token_id": 1, "eos_token_id": 2, "pad_token_id": 0})

    def write_template(self, folder: Path, system: str, after_image: str) -> None:
        constants = f"{{%- set system = {system!r} %}}\n{{%- set image = {self.placeholder + after_image!r} %}}\n"
        replace_text(folder / "chat_template.jinja", constants + TEMPLATE)
