"""`tokeneng inspect`."""

import math
from dataclasses import asdict
from pathlib import Path
from typing import Any

import torch
from PIL import Image, ImageDraw, ImageFont

from ..cards.catalog import checks
from ..modeling.chat import encode_chat
from ..modeling.photos import open_photo
from .answering import Decoding, torch_answers
from .loading import load
from .reviews import draw_review

COLOURS = {"local": "#ff7a00", "summary": "#00b7ff", "boosted": "#ff7a00", "kept": "#00d26a", "fused": "#ff3dcb"}
GAP, LEGEND, SIDE, CELL = 4, 40, 336, 20  # In pixels.


def surviving_tokens(model: Any, input_ids: torch.Tensor, picture: Any) -> list[int]:
    """The tokens whose rotary positions reach the layers above the cut, in their order there."""
    seen = []

    def record(_: object, args: tuple[torch.Tensor, ...], kwargs: dict[str, torch.Tensor]) -> None:
        seen.append(kwargs["position_ids"] if "position_ids" in kwargs else args[1])

    with model.text_decoder.rotary_emb.register_forward_pre_hook(record, with_kwargs=True):
        model(input_ids, pictures=[[picture]], logits_to_keep=1)
    whole, pruned = (positions.flatten(0, -2).T.tolist() for positions in (seen[0], seen[-1]))
    columns = (input_ids[0] == model.config.image_token_id).nonzero()[:, 0].tolist()
    token_at = {tuple(whole[column]): token for token, column in enumerate(columns)}
    return [token_at[place] for place in map(tuple, pruned) if place in token_at]


def marked_tokens(model: Any, input_ids: torch.Tensor, picture: Any) -> dict[str, list[int]]:
    """Which of a picture's tokens the method acts on, by kind, as the export's own code chooses them."""
    method = model.current_method()
    if hasattr(method, "select"):
        local, summary = (mask.nonzero()[:, 0].tolist() for mask in method.select(picture))
        return {"local": local, "summary": summary}
    if method.settings.method in ("seeme", "fastv"):
        tokens = surviving_tokens(model, input_ids, picture)
        notes = method.prepare(picture)
        fused = min(method.settings.select, len(notes["pool"])) if "pool" in notes else 0  # They stand first.
        return {"kept": tokens[fused:], "fused": tokens[:fused]}
    if method.settings.method == "pai":
        return {"boosted": list(range(len(picture.embeds)))}
    raise ValueError(
        f"{method.settings.method} chooses no image tokens. Inspect a check, paint, pai, seeme or fastv export."
    )


def crop_images(processor: Any, pixels: torch.Tensor) -> list[Image.Image]:
    """The crops as the tower sees them."""
    mean, deviation = (torch.tensor(getattr(processor.image_processor, name)) for name in ("image_mean", "image_std"))
    values = ((pixels.flatten(0, -4).permute(0, 2, 3, 1) * deviation + mean) * 255).round().clamp(0, 255).byte()
    return [Image.fromarray(crop.numpy()).resize((SIDE, SIDE)) for crop in values]


def draw_crop(crop: Image.Image, cells: dict[str, set[int]], down: int, across: int) -> Image.Image:
    """Unmarked cells are dimmed. A cell of two kinds gets two frames."""
    drawn = crop.point(lambda value: value * 0.4)
    pen = ImageDraw.Draw(drawn)
    frames = [0] * (down * across)
    for kind, own in cells.items():
        for cell in sorted(own):
            row, column = divmod(cell, across)
            left, right = (round(crop.width * edge / across) for edge in (column, column + 1))
            top, bottom = (round(crop.height * edge / down) for edge in (row, row + 1))
            if not frames[cell]:
                drawn.paste(crop.crop((left, top, right, bottom)), (left, top))
            inset = 3 * frames[cell]
            frames[cell] += 1
            frame = (left + inset, top + inset, right - 1 - inset, bottom - 1 - inset)
            pen.rectangle(frame, outline=COLOURS[kind], width=2)
    return drawn


def compose(panels: list[Image.Image], places: list[tuple[int, int]], counts: dict[str, int]) -> Image.Image:
    pitch_x, pitch_y = (side + GAP for side in panels[0].size)
    width = (max(column for column, _ in places) + 1) * pitch_x - GAP
    height = (max(row for _, row in places) + 1) * pitch_y - GAP
    sheet = Image.new("RGB", (max(width, SIDE), height + LEGEND), "white")
    for panel, (column, row) in zip(panels, places, strict=True):
        sheet.paste(panel, (column * pitch_x, row * pitch_y))
    pen = ImageDraw.Draw(sheet)
    for index, (kind, count) in enumerate(counts.items()):
        pen.rectangle((8 + 160 * index, height + 11, 26 + 160 * index, height + 29), outline=COLOURS[kind], width=3)
        pen.text((34 + 160 * index, height + 20), f"{count} {kind}", "black", ImageFont.load_default(17), "lm")
    return sheet


def panel_places(model: Any, processor: Any, inputs: dict[str, Any], tiles: int, shape: float) -> list[tuple[int, int]]:
    """Tiles in their grid, and the overview crop to their right. `shape` is the photograph's width over its height."""
    if not tiles:
        return [(0, 0)]
    overview = tiles
    if "image_sizes" in inputs:
        from transformers.image_processing_utils import select_best_resolution

        size = select_best_resolution(inputs["image_sizes"][0].tolist(), model.config.image_grid_pinpoints)
        across = size[1] // model.config.vision_config.image_size
        overview = 0
    elif not (across := processor.decode(inputs["input_ids"][0]).count("<row_1_col_")):
        divisors = [count for count in range(1, tiles + 1) if tiles % count == 0]
        across = min(divisors, key=lambda count: abs(count**2 / tiles - shape))
    places = [(index % across, index // across) for index in range(tiles)]
    places.insert(overview, (across, 0))
    return places


def draw_tokens(model: Any, processor: Any, photo: Image.Image, prompt: str) -> tuple[Image.Image, dict[str, Any]]:
    if hasattr(model.config, "abstractor") or hasattr(model.config, "qformer_config"):
        raise ValueError(
            "This model's visual tokens are learned queries, with no place in the image. Inspect another family."
        )
    inputs = encode_chat(processor, [photo], prompt)
    picture = model.read_images(**inputs)[0][0]
    marked = marked_tokens(model, inputs["input_ids"].to(model.device), picture)
    _, patches, per_crop, *_ = vars(picture).values()  # Releases name these fields differently.
    if "image_grid_thw" in inputs:  # The whole photograph is one crop.
        down, across = (inputs["image_grid_thw"][0, 1:] // model.config.vision_config.spatial_merge_size).tolist()
        crops = [photo.resize((CELL * across, CELL * down))]
    else:
        down = across = math.isqrt(per_crop + 1)
        crops = crop_images(processor, inputs["pixel_values"])

    cells: list[dict[str, set[int]]] = [{kind: set() for kind in marked} for _ in crops]
    for kind, tokens in marked.items():
        for cell in patches[tokens].tolist():
            crop, patch = divmod(cell, per_crop)
            patch -= per_crop - down * across
            if cell >= 0 and patch >= 0:  # Newlines and CLS have no place.
                cells[crop][kind].add(patch)
    counts = {kind: len(tokens) for kind, tokens in marked.items()}
    panels = [draw_crop(crop, own, down, across) for crop, own in zip(crops, cells, strict=True)]
    places = panel_places(model, processor, inputs, len(crops) - 1, photo.width / photo.height)
    return compose(panels, places, counts), {"tokens": len(picture.embeds), "marked": counts}


@torch.no_grad()
def inspect(
    checkpoint: str | Path,
    image: str | Path | Image.Image,
    output: str | Path,
    *,
    prompt: str = "Describe this image.",
    max_new_tokens: int = 256,
    force: bool = False,
    **loading: Any,
) -> dict[str, Any]:
    """Draw the tokens that the method boosts, keeps or fuses, or with the self-check the caption and its things.

    `loading` options are those of `load`.
    """
    photo, output = open_photo(image), Path(output).expanduser()
    if output.suffix.lower() != ".png":
        raise ValueError(f"{output} is not a PNG's name. End --output with .png.")
    if output.exists() and not force:
        raise FileExistsError(f"{output} already exists. Pass --force to replace it, or choose another --output.")
    model, processor = load(checkpoint, **loading)
    if checks(model.config.mitigation["method"]):
        how = Decoding(max_new_tokens, temperature=0, top_p=1, seed=None, stop_on_repeat=True)
        answer = torch_answers(model, processor, [photo], prompt, how, compare=False, check=None)
        sheet = draw_review(photo, answer, model.config.mitigation["threshold"])
        found = {"marked": {}, **{key: asdict(answer)[key] for key in ("text", "untrimmed", "checked", "things")}}
    else:
        sheet, found = draw_tokens(model, processor, photo, prompt)
    output.parent.mkdir(parents=True, exist_ok=True)
    sheet.save(output, "PNG")
    return {"output": str(output), **found}
