"""The commands. Each parses its options, calls the Python function of the same name, and prints."""

import json
import os
import sys
from collections.abc import Callable
from dataclasses import asdict
from typing import Any

import click

import tokeneng


class Commands(click.Group):
    def invoke(self, ctx: click.Context) -> Any:
        os.environ.setdefault("TRANSFORMERS_VERBOSITY", "error")
        if not sys.stderr.isatty():
            os.environ.setdefault("HF_HUB_DISABLE_PROGRESS_BARS", "1")
        try:
            return super().invoke(ctx)
        except BrokenPipeError:
            raise
        except (ValueError, OSError, ImportError) as error:
            if os.environ.get("TOKENENG_DEBUG"):
                raise
            raise click.ClickException(str(error)) from None


def options(*decorators: Callable[[Any], Any]) -> Callable[[Any], Any]:
    def decorate(command: Any) -> Any:
        for decorator in reversed(decorators):
            command = decorator(command)
        return command

    return decorate


def parse_settings(_: click.Context, __: click.Parameter, pairs: tuple[str, ...]) -> dict[str, Any]:
    settings = {}
    for pair in pairs:
        key, _equals, value = pair.partition("=")
        try:
            settings[key.strip()] = json.loads(value.lower().replace("none", "null").replace("nan", "NaN"))
        except ValueError:
            raise click.BadParameter(f"'{pair}' is not KEY=VALUE with a JSON value, such as alpha=0.5.") from None
    return settings


def show(as_json: bool, result: Any, text: str) -> None:
    click.echo(json.dumps(result, indent=2, default=str) if as_json else text)


json_option = click.option("--json", "as_json", is_flag=True, help="Print the result as JSON.")
revision_option = click.option("--revision", help="Branch, tag or commit of a Hub repository.")
model_options = options(
    click.option("--model", required=True, help="An alias from `tokeneng list`, a Hub id or a folder."),
    click.option("--method", required=True, help="A method from `tokeneng list`."),
    revision_option,
)
device_options = options(
    click.option("--dtype", help="float32, bfloat16 or float16.  [default: the fastest here]"),
    click.option("--device", help="cpu, cuda, cuda:1, mps, ...  [default: the fastest here]"),
)
loading_options = options(
    device_options,
    click.option("--trust-remote-code", is_flag=True, help="Allow a Hub id, whose code will run."),
    revision_option,
)


@click.group(cls=Commands, context_settings={"help_option_names": ["-h", "--help"], "show_default": True})
@click.version_option(tokeneng.__version__)
def main() -> None:
    """Bake training-free fixes for hallucination into vision-language checkpoints."""


@main.command()
@model_options
@click.option("--output", "-o", help="The folder to write.  [default: ./MODEL-METHOD]")
@click.option(
    "--set", "settings", multiple=True, metavar="KEY=VALUE", callback=parse_settings, help="A setting, as JSON."
)
@click.option("--preset", help="default, paper, or a file from `tokeneng tune`.")
@click.option("--link", is_flag=True, help="Hard-link the weights in place of copying them.")
@click.option("--force", is_flag=True, help="Replace an earlier export in the output folder.")
@json_option
def export(as_json: bool, **arguments: Any) -> None:
    """Write a checkpoint with a method built in."""
    folder = tokeneng.export(**arguments)
    show(as_json, {"output": folder}, f"Exported to {folder}")


@main.command()
@click.argument("checkpoint")
@click.argument("more_images", nargs=-1, metavar="")
@click.option("--image", multiple=True, metavar="FILE...", help="One or more images.")
@click.option("--prompt", default="Describe this image.")
@click.option("--max-new-tokens", default=256)
@click.option("--temperature", default=0.0, help="0 decodes greedily.")
@click.option("--top-p", default=1.0)
@click.option("--seed", type=int, help="Makes sampling repeatable.")
@click.option("--no-loop-guard", is_flag=True, help="Let the answer repeat itself.")
@click.option("--compare", is_flag=True, help="Also give the unmitigated answer.")
@loading_options
@json_option
def run(
    as_json: bool, image: tuple[str, ...], more_images: tuple[str, ...], no_loop_guard: bool, **arguments: Any
) -> None:
    """Answer a prompt about images, with a folder or Hub id."""
    if more_images and len(image) > 1:
        raise click.UsageError("The images' order is ambiguous. List them all after one --image, or give each its own.")
    answer = tokeneng.run(image=image + more_images, stop_on_repeat=not no_loop_guard, **arguments)
    show(
        as_json,
        asdict(answer),
        f"Base:\n{answer.base.text}\n\nMitigated:\n{answer.text}" if answer.base else answer.text,
    )
    if answer.stopped_by == "loop_guard":
        click.echo("The loop guard ended the answer at a repeated sentence.", err=True)


@main.command()
@click.argument("checkpoint")
@loading_options
@json_option
def verify(as_json: bool, **arguments: Any) -> None:
    """Prove that an export is whole and its method runs."""
    result = tokeneng.verify(**arguments)
    show(as_json, result, "\n".join(f"ok  {name}: {finding}" for name, finding in result["checks"].items()))


@main.command("list")
@json_option
def list_(as_json: bool) -> None:
    """Show the models, methods and settings, and which pairs work."""
    found = tokeneng.list()
    lines = ["Models (or any Hub id or folder of these families)"]
    lines += [f"  {alias:23}{model['family']:12}{model['repo']}" for alias, model in found["models"].items()]
    for name, method in found["methods"].items():
        lines += ["", f"{name}: {method['summary']}"]
        lines += [f"  {key:19}{json.dumps(s['default']):7}{s['doc']}" for key, s in method["settings"].items()]
    lines += ["", "Some models have defaults of their own; an export's card shows those in force.", "", "Formats"]
    lines += [" " * 14 + "".join(f"{name:12}" for name in found["methods"])]
    for family, methods in found["pairs"].items():
        lines += [f"  {family:12}" + "".join(f"{','.join(formats) or '-':12}" for formats in methods.values())]
    show(as_json, found, "\n".join(line.rstrip() for line in lines))
