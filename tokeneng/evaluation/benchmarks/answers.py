"""Pairing stored answers with a benchmark's items."""

from collections.abc import Callable, Iterable, Mapping

from ...plumbing.tables import Record
from .base import Answered, Item


def plain_id(name: str) -> str:
    """pandas can save 7 as 7.0."""
    return name.removesuffix(".0")


def pair_by_id(records: Iterable[Record], items: Mapping[str, Item], key: Callable[[str], str] = plain_id) -> Answered:
    """Each answer with its item. An unknown or repeated id would skew the score, and is refused."""
    answered: dict[str, tuple[Item, str]] = {}
    for record in records:
        if (name := key(record.text("id"))) not in items:
            raise ValueError(f"{record.place} answers '{record['id']}', which the truth lacks. Use the matching truth.")
        if name in answered:
            raise ValueError(f"{record.place} answers '{record['id']}' a second time. Keep one answer for each.")
        answered[name] = (items[name], record["answer"])
    return list(answered.values())
