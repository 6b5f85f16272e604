"""Joins the modules of modeling/ into one standalone file, which keeps only the definitions that it uses."""

import ast
import re
import sys
import textwrap
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from functools import cache
from importlib.util import resolve_name
from pathlib import Path

from ..cards import catalog
from ..checkpoint.config import model_type

MODELING = "tokeneng.modeling"
BANNER = "# ==== "
ROOT = Path(__file__).parents[2]


@dataclass
class Module:
    """A module's top level: where its imported names come from, and its other statements with their text."""

    doc: str
    imports: dict[str, tuple[str, str | None]] = field(default_factory=dict)
    statements: dict[ast.stmt, str] = field(default_factory=dict)


def module_text(name: str) -> str:
    return ROOT.joinpath(*name.split(".")).with_suffix(".py").read_text(encoding="utf-8")


def parse_module(name: str, text: str) -> Module:
    tree, lines, start = ast.parse(text), text.splitlines(), 0
    module = Module(ast.get_docstring(tree) or "")
    for node in tree.body:
        if isinstance(node, ast.Import):
            module.imports |= {alias.asname or alias.name: (alias.name, None) for alias in node.names}
        elif isinstance(node, ast.ImportFrom):
            origin = resolve_name("." * node.level + (node.module or ""), name.rpartition(".")[0])
            module.imports |= {alias.asname or alias.name: (origin, alias.name) for alias in node.names}
        elif isinstance(node, ast.If) and ast.unparse(node.test) == "TYPE_CHECKING":
            pass  # In one file, the names that it imports are at hand.
        elif start:  # The first statement is the docstring. The others keep the comments above them.
            module.statements[node] = "\n".join(lines[start : node.end_lineno]).strip("\n")
        start = node.end_lineno or start
    return module


@cache
def read_module(name: str) -> Module:
    return parse_module(name, module_text(name))


@cache
def defined_names(node: ast.stmt) -> list[str]:
    if isinstance(node, ast.FunctionDef | ast.ClassDef):
        return [node.name]
    return [name.id for name in ast.walk(node) if isinstance(name, ast.Name) and isinstance(name.ctx, ast.Store)]


class Bundle:
    """All of an entry module, and whatever it reaches in the package."""

    def __init__(self, name: str, entry: Module, extras: Iterable[str]) -> None:
        self.modules = {name: entry}
        self.used: set[ast.stmt] = set()
        self.owners: dict[str, tuple[str, str | None]] = {}
        for node in entry.statements:
            self.keep(name, node)
        for member in extras:
            self.resolve(name, member)
        self.entry = name

    def keep(self, module: str, node: ast.stmt) -> None:
        if node not in self.used:
            self.used.add(node)
            for name in ast.walk(node):
                if isinstance(name, ast.Name):
                    self.resolve(module, name.id)

    def resolve(self, module_name: str, name: str) -> None:
        if module_name not in self.modules:
            self.modules[module_name] = read_module(module_name)
        module = self.modules[module_name]
        nodes = [node for node in module.statements if name in defined_names(node)]
        owner = (module_name, name) if nodes else module.imports.get(name)
        if owner and not nodes and owner[0].startswith("tokeneng"):
            self.resolve(owner[0], name)
        elif owner:
            if self.owners.setdefault(name, owner) != owner:
                raise RuntimeError(f"`{name}` means one thing in {owner[0]} and another in {self.owners[name][0]}.")
            registrations = [node for node in module.statements if isinstance(node, ast.Expr)] if nodes else []
            for node in (*nodes, *registrations):
                self.keep(module_name, node)

    def ordered(self, name: str, done: dict[str, Module]) -> dict[str, Module]:
        """The modules, each after those that it imports."""
        for origin, _ in self.modules[name].imports.values():
            if origin in self.modules and origin not in done:
                self.ordered(origin, done)
        done[name] = self.modules[name]
        return done

    def import_lines(self) -> str:
        names: dict[str, list[str]] = {}
        groups: tuple[list[str], list[str]] = ([], [])
        for local, (origin, name) in sorted(self.owners.items(), key=lambda item: (item[1][0], item[0])):
            if name is None:
                alias = "" if local == origin else f" as {local}"
                groups[origin not in sys.stdlib_module_names].append(f"import {origin}{alias}")
            elif not origin.startswith("tokeneng"):
                names.setdefault(origin, []).append(name)
        for origin, members in names.items():
            groups[origin.split(".")[0] not in sys.stdlib_module_names].append(
                f"from {origin} import {', '.join(members)}"
            )
        return "\n\n".join("\n".join(group) for group in groups)

    def text(self) -> str:
        parts = [self.import_lines()]
        for module in self.ordered(self.entry, {}).values():
            if kept := [text for node, text in module.statements.items() if node in self.used]:
                parts += [f"{BANNER}{module.doc.splitlines()[0]}\n\n{kept[0]}", *kept[1:]]
        return "\n\n\n".join(parts) + "\n"


def link(entry: str, renames: Mapping[str, str], origins: Mapping[str, str]) -> str:
    """Bundle a module of modeling/ with its placeholder names renamed, and some imported from `origins` instead."""
    name = f"{MODELING}.{entry}"
    module = parse_module(name, re.sub(r"\w+", lambda word: renames.get(word[0], word[0]), module_text(name)))
    module.imports |= {member: (f"{MODELING}.{origin}", member) for member, origin in origins.items()}
    return Bundle(name, module, origins).text()


def method_class_name(method: str) -> str:
    return catalog.settings_class(method).__name__.removesuffix("Settings")


def class_prefix(method: str, family: str) -> str:
    return method_class_name(method) + catalog.layout(family).title


def generation_class(method: str) -> tuple[str, str]:
    """The least that a method needs of `generate`, and its module."""
    if catalog.checks(method):
        return "CheckedGeneration", "check.generation"
    if hasattr(catalog.settings_class(method), "stop_on_repeat"):
        return "GuardedGeneration", "features.guarded"
    return "Generation", "generation"


def with_header(summary: str, body: str) -> str:
    """Put a docstring with a table of contents before a bundle."""
    lines = [(number, line) for number, line in enumerate(body.splitlines(), 1) if line.startswith(BANNER)]
    opening = f'# SPDX-License-Identifier: Apache-2.0\n"""{summary}\n\nWritten by tokeneng. Its sections, by line:\n'
    shift = opening.count("\n") + len(lines) + 2
    contents = "".join(f"{number + shift:5}  {line.removeprefix(BANNER)}\n" for number, line in lines)
    return f'{opening}{contents}"""\n\n{body}'


def modeling_source(method: str, family: str) -> str:
    """The text of `modeling_<method>_<family>.py`."""
    title, prefix = catalog.layout(family).title, class_prefix(method, family)
    first, family_module = catalog.first_method(method), f"families.{family}.model"
    classes = {
        "ChosenMethod": (method_class_name(first), f"methods.{first}.maths") if first else ("Method", "method"),
        "ChosenGeneration": generation_class(method),
        "FamilyModel": (f"Mitigated{title}", family_module),
        "FamilyConfig": (f"{title}Config", family_module),
    }
    origins = dict(classes.values())
    if processor := catalog.layout(family).processor:
        origins[processor] = family_module
    names = {alias: name for alias, (name, _) in classes.items()} | {
        "ExportConfig": f"{prefix}Config",
        "ExportModel": f"{prefix}ForConditionalGeneration",
        "export_type": model_type(method, family),
    }
    facts = catalog.method_facts(method)
    guide = ["To read the method, start at the sections that cite its paper."] * bool(first)
    guide += ["The self-check begins at the class CheckedGeneration."] * catalog.checks(method)
    paragraphs = [
        f"{title} with {facts['title']} built in. Its settings are in config.json.",
        f"The method {facts['summary']}.",
        " ".join([*guide, "The other sections let it act within the stock decoder."]),
    ]
    summary = "\n\n".join(textwrap.fill(paragraph, 117) for paragraph in paragraphs)
    requirement = link("requirement", {"2": str(catalog.layout(family).oldest_transformers)}, {})
    return with_header(summary, requirement.lstrip() + "\n" + link("checkpoint", names, origins))


def runner_source(method: str, family: str) -> str:
    """The text of `run_onnx.py`."""
    layout = catalog.layout(family)
    planner = f"{layout.plan_images.__module__}.{layout.plan_images.__name__}".removeprefix(f"{MODELING}.")
    runner = "checking.CheckedRunner" if catalog.checks(method) else "runner.BaseRunner"
    paths = {"chosen_planner": planner, "ChosenRunner": f"runner.{runner}", "ChosenGraphs": f"runner.{layout.graphs}"}
    homes = {alias: path.rpartition(".") for alias, path in paths.items()}
    names = {alias: name for alias, (_, _, name) in homes.items()}
    body = link("runner.cli", names, {name: module for module, _, name in homes.values()})
    return with_header("Runs this folder's ONNX graphs without torch. See `python run_onnx.py --help`.", body)


def shipped_code(method: str, family: str) -> dict[str, str]:
    """The Python files that an export can hold."""
    return {
        f"modeling_{model_type(method, family)}.py": modeling_source(method, family),
        "run_onnx.py": runner_source(method, family),
    }
