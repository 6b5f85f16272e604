"""Each method in its plainest form: one row, no cache, whole attention matrices, and the stock model's modules."""

import math
import re
import sys
from dataclasses import dataclass
from functools import partial
from unittest.mock import patch

import torch
from tiny import image_mark
from torch.nn.functional import avg_pool2d, cosine_similarity, interpolate, kl_div
from transformers import AttentionInterface
from transformers.models.llama.modeling_llama import apply_rotary_pos_emb


def plain_attention(module, q, k, v, _, scaling, mix, **__):
    k, v = (part[0].repeat_interleave(q.shape[1] // part.shape[1], 0) for part in (k, v))
    return mix(q[0] @ k.transpose(1, 2) * scaling, v).transpose(0, 1)[None], None


AttentionInterface.register("plain", plain_attention)


@dataclass
class Seen:
    """One image, as the stock model sees it."""

    embeds: torch.Tensor
    attentions: list  # By vision layer, (crops, heads, keys, keys).
    inputs: dict
    deep: list  # Qwen3-VL's features for its first decoder layers.


class Plain:
    def __init__(self, stock, processor, method, settings):
        self.stock, self.processor, self.method, self.settings = stock, processor, method, settings
        self.config, self.decoder = stock.config, stock.get_decoder()
        self.depth = len(self.decoder.layers)
        self.family = getattr(stock, "base_model_type", self.config.model_type)
        self.axes = self.deep = None  # For the sequence at hand, by column.

    def image_inputs(self, image, copies=1):
        text = image_mark(self.processor, self.family) * copies
        return dict(self.processor(text=[text], images=[[image] * copies], return_tensors="pt"))

    def see(self, inputs):
        attentions, embeds, deep = [], [], []

        def keep_qwens(module, args, options):
            """Its tower returns no attention, and some layers attend within windows."""
            q, k, _ = module.qkv(args[0]).view(len(args[0]), 3, module.num_heads, -1).unbind(1)
            rotate = sys.modules[type(module).__module__].apply_rotary_pos_emb_vision
            q, k = rotate(q, k, *options["position_embeddings"])
            window = torch.repeat_interleave(options["cu_seqlens"].diff())
            scores = torch.einsum("qhd,khd->hqk", q, k) * module.scaling
            attentions.append(scores.masked_fill(window[:, None] != window, -math.inf).softmax(-1)[None])

        modules = dict(self.stock.named_modules())
        towers = [
            m for name, m in modules.items() if "vision" in name and re.search(r"(self_attn|\d.attention)$", name)
        ]
        hooks = [m.register_forward_hook(lambda _, __, output: attentions.append(output[1])) for m in towers]
        for name, module in modules.items():
            if "visual.blocks" in name and name.endswith(".attn"):
                hooks.append(module.register_forward_pre_hook(keep_qwens, with_kwargs=True))
            if name.rpartition(".")[0].endswith("deepstack_merger_list"):
                hooks.append(module.register_forward_hook(lambda _, __, output: deep.append(output)))
        hooks.append(self.decoder.layers[0].input_layernorm.register_forward_pre_hook(lambda _, a: embeds.append(a[0])))
        self.stock(**inputs)
        for hook in hooks:
            hook.remove()
        own = embeds[0][inputs["input_ids"] == self.config.image_token_id]
        if int(inputs.get("batch_num_images", [1])[0]) == 2:  # One of two copies.
            return Seen(own[: len(own) // 2], [attention[:1] for attention in attentions], inputs, deep)
        return Seen(own, attentions, inputs, deep)

    def spread(self, seen, per_patch):
        """Values (crops, patches) for each of the image's tokens; 0 where a token is no patch."""
        if self.family == "llava_next":
            pack = self.stock.model.pack_image_features
            packed = pack([per_patch[..., None]], seen.inputs["image_sizes"], "default", image_newline=torch.zeros(1))
            return packed[0][0][:, 0]
        if self.family == "llava_onevision":
            nearest = partial(interpolate, mode="nearest-exact")
            with patch("torch.nn.functional.interpolate", lambda values, size, mode: nearest(values, size)):
                arguments = (seen.inputs["image_sizes"], torch.zeros(1), self.config.vision_aspect_ratio)
                return self.stock.model.pack_image_features([per_patch[..., None]], *arguments)[0][0][:, 0]
        return torch.cat([torch.zeros(len(seen.embeds) - per_patch.numel()), per_patch.flatten()])

    def saliency(self, seen, layer):
        attention, tower = seen.attentions[layer], self.config.vision_config.model_type
        has_cls = tower in ("clip_vision_model", "internvl_vision")
        received = attention[:, :, 0, 1:].mean(1) if has_cls else attention.mean((1, 2))
        if self.family.startswith("qwen"):  # The patches of a block follow each other.
            merged = received.view(1, -1, 4).mean(2)
            return merged[:, self.window_order(seen)] if self.family == "qwen2_5_vl" else merged
        side = math.isqrt(received.shape[1])
        block = 2 if self.family in ("gemma3", "internvl") else getattr(self.config, "scale_factor", 1)
        return avg_pool2d(received.view(-1, 1, side, side), block).flatten(1)

    def window_order(self, seen):
        """Windows are 2 by 2 tokens."""
        _, height, width = (seen.inputs["image_grid_thw"][0] // 2).tolist()
        places = [(y, x) for y in range(height) for x in range(width)]
        in_tower = sorted(places, key=lambda place: (place[0] // 2, place[1] // 2, *place))
        return [in_tower.index(place) for place in places]

    def gains(self, seen):
        s = self.settings
        if self.method == "pai":
            return torch.full((len(seen.embeds),), s["alpha"])
        feeding = getattr(self.config, "vision_feature_layer", -1)
        feeding = max(feeding) if isinstance(feeding, list) else feeding
        early = self.saliency(seen, 0)
        late = self.saliency(seen, feeding if s["summary_layer"] is None else s["summary_layer"])
        gains = torch.zeros_like(early)
        for crop, patches in enumerate(late):
            gains[crop, early[crop].argsort(descending=True)[: math.floor(s["ratio"] * len(patches))]] = s["alpha"]
            q1, q3 = patches.quantile(0.25), patches.quantile(0.75)
            summary = patches > q3 + 1.5 * (q3 - q1)
            if s["summary_ratio"] is not None:
                summary = patches.argsort(descending=True)[: math.floor(s["summary_ratio"] * len(patches))]
            gains[crop, summary] = s["beta"]
        return self.spread(seen, gains)

    def layer(self, index, hidden, positions, visual, boost=None, spin=()):
        """One layer's output and attention probabilities. `boost` is (queries, keys); `spin` lists queries."""
        layer, text, found = self.decoder.layers[index], self.config.text_config, []
        kind = getattr(text, "layer_types", None) and text.layer_types[index]
        allowed = torch.ones(len(hidden), len(hidden)).tril().bool()
        if self.family == "gemma3":
            run = (~visual).cumsum(0)
            allowed |= visual & visual[:, None] & (run == run[:, None])
        if text.model_type == "mistral" or kind == "sliding_attention":
            allowed &= positions[:, None] - positions < text.sliding_window

        def mix(scores, values):
            if boost is not None:
                scores = scores + boost * scores.abs()
            found.append(scores.masked_fill(~allowed, -math.inf).softmax(-1))
            mixed = found[0] @ values
            for row in spin:
                if visual[: row + 1].any():
                    order = scores[:, row, : row + 1][:, visual[: row + 1]].sum(1).argsort(descending=True)
                    mixed[order[math.floor(self.settings["ratio"] * len(scores)) :], row] *= self.settings["scale"]
            return mixed

        ids = positions[None]
        if self.family.startswith("qwen"):
            ids = self.axes[:, :, positions] if visual.any() else ids.expand(3, 1, -1)
        rotary = self.decoder.rotary_emb(hidden, ids, *[kind] * (self.family == "gemma3"))
        if self.family == "mplug_owl2":
            return self.owl_layer(layer, hidden, rotary, visual, mix), found[0]
        with patch.object(self.decoder.config, "_attn_implementation_internal", "plain"):
            output = layer(hidden[None], position_embeddings=rotary, mix=mix)[0]
        if visual.any() and index < len(self.deep):
            output = output + self.deep[index][positions]
        return output, found[0] if found else None

    def owl_layer(self, layer, hidden, rotary, visual, mix):
        def call(module, x):
            if hasattr(module, "multiway"):
                return torch.stack([module.multiway[int(flag)](row) for row, flag in zip(x, visual, strict=True)])
            return module(x)

        attention, normed = layer.self_attn, call(layer.input_layernorm, hidden)
        q, k, v = (
            call(p, normed).view(1, len(hidden), -1, attention.head_dim).transpose(1, 2)
            for p in (attention.q_proj, attention.k_proj, attention.v_proj)
        )
        mixed, _ = plain_attention(attention, *apply_rotary_pos_emb(q, k, *rotary), v, None, q.shape[-1] ** -0.5, mix)
        hidden = hidden + attention.o_proj(mixed[0].flatten(1))
        return hidden + layer.mlp(call(layer.post_attention_layernorm, hidden))

    def show(self, hidden, visual, seen):
        hidden[visual] = torch.cat([one.embeds for one in seen])
        levels = zip(*(one.deep for one in seen), strict=True)
        self.deep = [torch.zeros_like(hidden).index_put((visual,), torch.cat(level)) for level in levels]

    def logits(self, hidden):
        return self.stock.get_output_embeddings()(self.decoder.norm(hidden[-1]))

    def states(self, hidden, visual, options=lambda index: {}):
        states = [hidden]
        for index in range(self.depth):
            states.append(self.layer(index, states[-1], torch.arange(len(hidden)), visual, **options(index))[0])
        return states

    def pool(self, seen):
        """SeeMe's step 2, as (vector, token it takes its position from)."""
        is_patch = torch.ones(len(seen.embeds))
        if self.family in ("llava_next", "llava_onevision"):
            is_patch = self.spread(seen, torch.ones_like(self.saliency(seen, 0)))
        z, members = seen.embeds, is_patch.nonzero()[:, 0].tolist()
        pool = [(z[i], i) for i in members] if self.settings["pool_originals"] else []
        for i in members:
            cosines = cosine_similarity(z[i][None], z).tolist()
            for j in sorted((j for j in members if j != i), key=lambda j: -cosines[j])[: self.settings["neighbors"]]:
                weight = max(cosines[j], 0) / (max(cosines[j], 0) + 1)
                pool.append((weight * z[i] + (1 - weight) * z[j], i))
        return pool

    def pruned_logits(self, hidden, visual, images, prompts):
        """SeeMe and FastV. `images` pairs each Seen with its columns."""
        s, cut = self.settings, self.settings["layer"]
        for index in range(cut):
            hidden, probabilities = self.layer(index, hidden, torch.arange(len(hidden)), visual)

        def run(entries, index):
            positions = torch.tensor([entry[1] for entry in entries])
            return self.layer(index, torch.stack([entry[0] for entry in entries]), positions, visual[positions])

        def lay_out(columns, before):
            own = [[*before.get(c, []), *[(hidden[c], c, "kept")] * (c not in dropped)] for c in columns]
            return [entry for entries in own for entry in entries]

        dropped, selected = set(), {}
        for start, stop in prompts:
            new = [(seen, columns) for seen, columns in images if start <= columns[0] < stop]
            if not new:
                continue
            question = list(range(new[-1][1][-1] + 1, stop)) or [stop - 1]
            paid = probabilities[:, question if self.method == "seeme" else question[-1:]].mean((0, 1))
            paid[stop - 1] = math.inf
            for _, columns in new:
                quota = s["ratio"] * len(columns)
                quota = max(1, math.floor(quota)) if self.method == "seeme" else round(quota)
                dropped |= set(sorted(columns, key=lambda c: -paid[c])[quota:]) - {stop - 1}
            if self.method == "seeme":
                pools = {c[0]: [(vector, c[i], c[0]) for vector, i in self.pool(seen)] for seen, c in new}
                layout = lay_out(range(stop), selected | pools)
                paid = run(layout, cut)[1][:, -len(question) :].mean((0, 1))
                for first in pools:
                    members = [i for i, entry in enumerate(layout) if entry[2] == first]
                    selected[first] = [
                        layout[i] for i in sorted(sorted(members, key=lambda i: -paid[i])[: s["select"]])
                    ]
        layout = lay_out(range(len(hidden)), selected)
        self.pruned_length = len(layout)
        for index in range(cut, self.depth):
            layout = [(vector, entry[1]) for vector, entry in zip(run(layout, index)[0], layout, strict=True)]
        return self.logits([layout[-1][0]])

    def noised(self, seen):
        """VCD's second view of one prompt's images."""
        rates = [
            1e-5 + (5e-3 - 1e-5) / (1 + math.exp(6 - 12 * t / 999)) for t in range(self.settings["noise_step"] + 1)
        ]
        signal = math.prod(1 - rate for rate in rates)
        pixels = [one.inputs["pixel_values"] for one in seen]
        pixels = [p[:1] if len(p) == 2 and self.family == "llava_onevision" else p for p in pixels]
        noise = torch.randn(
            sum(p.numel() for p in pixels), generator=torch.Generator().manual_seed(self.settings["seed"])
        )
        for one, p, e in zip(seen, pixels, noise.split([p.numel() for p in pixels]), strict=True):
            noised = signal**0.5 * p + (1 - signal) ** 0.5 * e.view_as(p)
            yield self.see(one.inputs | {"pixel_values": noised.expand_as(one.inputs["pixel_values"])})

    def scores(self, ids, seen, prompts):
        """The scores of the token after `ids`. `prompts` are the spans that were not generated."""
        s, visual, hidden = self.settings, ids == self.config.image_token_id, self.decoder.embed_tokens(ids)
        if not seen:
            return self.logits(self.states(hidden, visual)[-1])
        self.show(hidden, visual, seen)
        if self.family.startswith("qwen"):
            grids = torch.cat([one.inputs["image_grid_thw"] for one in seen])
            self.axes = self.stock.model.get_rope_index(ids[None], visual[None].int(), grids)[0]
        columns = visual.nonzero()[:, 0].split([len(one.embeds) for one in seen])
        images = [(one, own.tolist()) for one, own in zip(seen, columns, strict=True)]
        if self.method in ("seeme", "fastv"):
            return self.pruned_logits(hidden, visual, images, prompts)
        last = self.method == "spin" or s.get("boost_first_token", False)
        steered = [i for i in range(len(ids)) if not any(a <= i < b - last for a, b in prompts)]
        if self.method == "spin":
            return self.logits(self.states(hidden, visual, lambda _: {"spin": steered})[-1])
        if self.method in ("paint", "pai"):
            gains, boost = torch.zeros(len(ids)), torch.zeros(len(ids), len(ids))
            gains[visual] = torch.cat([self.gains(one) for one in seen])
            boost[steered] = gains
            layers = range(s["start_layer"], s["end_layer"] or self.depth)
            logits = self.logits(self.states(hidden, visual, lambda i: {"boost": boost} if i in layers else {})[-1])
            if s["gamma"] == 1:
                return logits
            u = self.logits(self.states(hidden[~visual], visual[~visual])[-1]).log_softmax(-1)
            scores = u + s["gamma"] * (logits.log_softmax(-1) - u)
        else:
            states = self.states(hidden, visual)
            logits = self.logits(states[-1])
        if self.method == "vcd":
            turns = [[one for one, own in images if a <= own[0] < b] for a, b in prompts]
            self.show(hidden, visual, [one for turn in turns for one in self.noised(turn)])
            scores = (1 + s["alpha"]) * logits - s["alpha"] * self.logits(self.states(hidden, visual)[-1])
        if self.method == "dola":
            head = self.stock.get_output_embeddings()
            p, early = logits.log_softmax(-1), [head(states[j][-1]).log_softmax(-1) for j in s["layers"]]
            scores = p - max(
                early, key=lambda q: sum(kl_div(x, (p.exp() + q.exp()) / 2, reduction="sum") for x in (p, q))
            )
        cutoff = s["beta"] if self.method == "vcd" else 0.1
        return scores.masked_fill(logits.softmax(-1) < cutoff * logits.softmax(-1).max(), -math.inf)

    @torch.no_grad()
    def follow(self, sequence, images, prompts):
        """The scores for each token that `sequence` has after its last prompt."""
        seen = [self.see(self.image_inputs(image)) for image in images]
        if sum(len(one.embeds) for one in seen) != (sequence == self.config.image_token_id).sum():
            seen = [self.see(self.image_inputs(image, 2)) for image in images]  # OneVision tiles only a lone image.
        return torch.stack([self.scores(sequence[:end], seen, prompts) for end in range(prompts[-1][1], len(sequence))])
