"""SeeMe (Tang et al., arXiv 2607.04163): select, merge and refine visual tokens once, when the prompt is read."""

import torch
from torch import Tensor
from torch.nn.functional import normalize

from ...features.pruning import Pruning, Row, best_per_image
from ...tokens import ALL, Picture, Tokens
from .settings import SeeMeSettings


def merge_neighbors(embeds: Tensor, neighbors: int | torch.SymInt) -> tuple[Tensor, Tensor]:
    """Blend each token with each of its nearest by cosine. Returns the blends, and the token each one came from."""
    index, unit = torch.arange(embeds.shape[0], device=embeds.device), normalize(embeds.float(), dim=1)
    similarity, nearest = (unit @ unit.T).masked_fill(index[:, None] == index, -torch.inf).topk(neighbors)
    weight = (similarity.clamp(min=0) / (similarity.clamp(min=0) + 1))[..., None]
    blends = weight * embeds[:, None] + (1 - weight) * embeds[nearest]
    return blends.flatten(0, 1).to(embeds.dtype), index[:, None].expand_as(nearest).flatten()


def refined_order(scores: Tensor, pool_images: Tensor, quotas: Tensor, images: Tensor, kept: Tensor) -> Tensor:
    """The final sequence, as indices into [pool; kept tokens]. An image's selection stands before its first token."""
    index = torch.arange(images.shape[0], device=images.device)
    members = images == torch.arange(quotas.shape[0], device=images.device)[:, None]
    starts = torch.where(members, index, images.shape[0]).amin(dim=1)
    selected = best_per_image(scores[: pool_images.shape[0]], pool_images, quotas)
    chosen = torch.cat([selected, torch.ones_like(kept, dtype=torch.bool)]).nonzero()[:, 0]
    places = torch.cat([2 * starts[pool_images], 2 * kept + 1])[chosen]
    return chosen[(places * scores.shape[0] + chosen).sort().indices]


class SeeMe(Pruning):
    settings_class = SeeMeSettings
    settings: SeeMeSettings

    def prepare(self, picture: Picture) -> dict[str, Tensor]:
        """How many tokens to keep, and (step 2) the pool with the token that each entry takes its position from."""
        count = torch.ones_like(picture.patches, dtype=torch.float64).sum(dim=0, keepdim=True)
        notes = {"quota": (count * count.new_tensor(self.settings.ratio)).floor().long().clamp(min=1)}
        if self.settings.select:
            patches = (picture.patches >= 0).nonzero()[:, 0].to(picture.embeds.device)
            originals = picture.embeds[patches]
            pool, origins = merge_neighbors(originals, torch.sym_min(self.settings.neighbors, patches.shape[0] - 1))
            notes |= {"pool": pool, "pool_origins": patches[origins]}
            if self.settings.pool_originals:
                notes |= {"pool": torch.cat([originals, pool]), "pool_origins": torch.cat([patches, patches[origins]])}
        return notes

    def rebuild(self, row: Row, tokens: Tokens) -> tuple[Tokens, Tensor]:
        notes = [self.prepare(picture) for picture in row.pictures]
        kept = row.best(torch.cat([note["quota"] for note in notes]))  # Step 1.
        if not self.settings.select:
            return tokens.take(ALL, kept), kept

        places = [(row.images == number).nonzero()[:, 0] for number in range(len(notes))]
        origins = torch.cat([own[note["pool_origins"].to(kept)] for own, note in zip(places, notes, strict=True)])
        pool = torch.cat([note["pool"] for note in notes])[None].to(tokens.embeds)
        layout = tokens.take(ALL, origins)._replace(embeds=pool).join(tokens.take(ALL, kept))

        # Step 3. The question follows every pool, so where a pool stands before it does not change its scores.
        asked = len(origins) + row.question[kept].nonzero()[:, 0]
        scores = row.call.model.text_decoder.layers[self.cut].self_attn.rank(row, layout, asked)
        quotas = kept.new_full((len(notes),), self.settings.select)
        order = refined_order(scores, row.images[origins], quotas, row.images, kept)
        return layout.take(ALL, order), torch.cat([torch.full_like(origins, -1), kept])[order]
