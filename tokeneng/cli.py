"""The commands. Each parses its options, calls the Python function of the same name, and prints."""

import json
import os
import shlex
import sys
from collections.abc import Callable
from dataclasses import asdict
from pathlib import Path
from typing import Any

import click

import tokeneng

OWN_PROCESS = "own process"
OUT_OF_MEMORY = ("out of memory", "can't allocate memory")  # As PyTorch words it, for an accelerator and for a CPU.


class Commands(click.Group):
    def invoke(self, ctx: click.Context) -> Any:
        os.environ.setdefault("TRANSFORMERS_VERBOSITY", "error")
        if not (sys.stderr and sys.stderr.isatty()):
            os.environ.setdefault("HF_HUB_DISABLE_PROGRESS_BARS", "1")
        try:
            return super().invoke(ctx)
        except BrokenPipeError:
            raise
        except (ValueError, OSError, ImportError) as error:
            if os.environ.get("TOKENENG_DEBUG"):
                raise
            raise click.ClickException(str(error)) from None
        except (MemoryError, RuntimeError) as error:
            is_full = isinstance(error, MemoryError) or any(words in str(error) for words in OUT_OF_MEMORY)
            if os.environ.get("TOKENENG_DEBUG") or not is_full:
                raise
            remedy = "Lower --batch-size or --longest-edge, or choose a smaller --dtype or another --device."
            raise click.ClickException(f"The device ran out of memory. {remedy}") from None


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


def show_push(as_json: bool, pushed: Any) -> None:
    place = f"{pushed.url} ({'private' if pushed.private else 'public'})"
    actions = [f"  {action:7}{name}" for action in ("upload", "copy", "delete") for name in getattr(pushed, action)]
    if not pushed.commit:
        lines = [f"Would push to {place}:", *(actions or ["  nothing has changed"])]
    else:
        lines = [
            f"{'Pushed to' if actions else 'Nothing has changed at'} {place}",
            f"Commit {pushed.commit}",
            "",
            pushed.snippet,
        ]
    show(as_json, asdict(pushed), "\n".join(lines))


def spare_torch(arguments: dict[str, Any]) -> None:
    """The ONNX runner uses transformers, which would spend seconds importing torch."""
    from .inference.locating import is_standalone

    is_onnx = arguments["runtime"] == "onnx" or is_standalone(Path(arguments["checkpoint"]).expanduser())
    if is_onnx and click.get_current_context().obj == OWN_PROCESS:
        sys.modules["torch"] = None  # type: ignore[assignment]


json_option = click.option("--json", "as_json", is_flag=True, help="Print the result as JSON.")
revision_option = click.option("--revision", help="Branch, tag or commit of a Hub repository.")
model_option = click.option(
    "--model", required=True, help="An alias from `tokeneng list`, a Hub id or a folder: a model, adapter or export."
)
METHOD_HELP = "A method from `tokeneng list`, or one with +check after it."
edge_option = click.option(
    "--longest-edge", type=int, help="Fewer visual tokens: 1024 gives SmolVLM 5 tiles, and Qwen a megapixel."
)
device_options = options(
    click.option("--dtype", help="float32, bfloat16 or float16.  [default: the fastest here]"),
    click.option("--device", help="cpu, cuda, cuda:1, mps, ...  [default: the fastest here]"),
)
loading_options = options(
    edge_option,
    device_options,
    click.option("--trust-remote-code", is_flag=True, help="Allow a Hub id, whose code will run."),
    revision_option,
)
runtime_option = click.option(
    "--runtime", type=click.Choice(["torch", "onnx"], case_sensitive=False), help="[default: torch, if the export can]"
)
rows_options = options(
    click.argument("checkpoint", required=False),
    click.option("--output", "-o", required=True, help="The .jsonl or .csv file to write."),
    click.option(
        "--report",
        is_flag=False,
        flag_value="",
        metavar="[FILE]",
        callback=lambda _, __, name: name == "" or name or False,
        help="Also write an HTML page.  [default FILE: named after the output]",
    ),
    click.option("--server", metavar="URL", help="An OpenAI-compatible server, in place of an export."),
    click.option("--model", metavar="NAME", help="The server's model."),
    click.option("--threshold", type=float, help="For a server: the log-odds below which a thing is denied."),
    click.option("--batch-size", type=int, help="[default: 16; 8 for weights over 2 GB; 32 in flight to a server]"),
    runtime_option,
    loading_options,
    json_option,
)
push_options = options(
    click.option("--public", is_flag=True, help="Create a public repository, or allow a push to one."),
    click.option("--overwrite-repo", is_flag=True, help="Replace a repository that is not a tokeneng export."),
    click.option("--dry-run", is_flag=True, help="List what would be sent."),
)
truth_options = options(
    click.option(
        "--truth", "--data", "truth", multiple=True, help="The ground truth's file or folder; may be repeated."
    ),
    click.option("--synonyms", help="Other names for objects.  [default for chair: downloaded from its authors]"),
)
generation_options = options(
    click.option("--images", required=True, help="The images' folder."),
    truth_options,
    click.option("--limit", type=int, help="Use only this many images, chosen at random."),
    click.option("--max-new-tokens", type=click.IntRange(1), help="[default: 512 for captions, 8 for questions]"),
    click.option("--batch-size", default=8),
    edge_option,
    device_options,
)


@click.group(cls=Commands, context_settings={"help_option_names": ["-h", "--help"], "show_default": True})
@click.version_option(tokeneng.__version__)
def main() -> None:
    """Bake training-free fixes for hallucination into vision-language checkpoints."""


@main.command()
@model_option
@click.option("--method", help=f"{METHOD_HELP}  [default: an earlier export's]")
@revision_option
@click.option("--output", "-o", help="The folder to write.  [default: ./MODEL-METHOD]")
@click.option(
    "--set", "settings", multiple=True, metavar="KEY=VALUE", callback=parse_settings, help="A setting, as JSON."
)
@click.option("--preset", help="default, paper, or a file from `tokeneng tune`.")
@edge_option
@click.option("--link", is_flag=True, help="Hard-link the weights in place of copying them.")
@click.option("--force", is_flag=True, help="Replace an earlier export in the output folder.")
@click.option(
    "--format",
    type=click.Choice(["torch", "onnx"], case_sensitive=False),
    help="onnx adds graphs.  [default: torch, or an earlier export's]",
)
@click.option("--quantize", metavar="int8", help="Quantize the ONNX graphs, for CPUs.")
@click.option("--standalone", is_flag=True, help="Write only what onnxruntime needs.")
@click.option("--dtype", metavar="float16", help="The ONNX graphs' dtype, for CUDA.  [default: float32]")
@click.option("--push-to-hub", metavar="REPO", help="Publish it. Without --output, nothing is kept locally.")
@push_options
@json_option
def export(as_json: bool, **arguments: Any) -> None:
    """Write a checkpoint with a method built in."""
    result = tokeneng.export(**arguments)
    if isinstance(result, Path):
        show(as_json, {"output": result}, f"Exported to {result}")
    else:
        show_push(as_json, result)


@main.command()
@click.argument("folder")
@click.argument("repo")
@push_options
@json_option
def push(as_json: bool, **arguments: Any) -> None:
    """Publish an export on the Hugging Face Hub."""
    show_push(as_json, tokeneng.push(**arguments))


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
@click.option("--check/--no-check", default=None, help="Whether the self-check acts.  [default: on descriptions]")
@click.option("--compare", is_flag=True, help="Also give the unmitigated answer.")
@runtime_option
@loading_options
@json_option
def run(
    as_json: bool, image: tuple[str, ...], more_images: tuple[str, ...], no_loop_guard: bool, **arguments: Any
) -> None:
    """Answer a prompt about images, with a folder or Hub id."""
    if more_images and len(image) > 1:
        raise click.UsageError("The images' order is ambiguous. List them all after one --image, or give each its own.")
    spare_torch(arguments)
    answer = tokeneng.run(image=image + more_images, stop_on_repeat=not no_loop_guard, **arguments)
    show(
        as_json,
        asdict(answer),
        f"Base:\n{answer.base.text}\n\nMitigated:\n{answer.text}" if answer.base else answer.text,
    )
    if answer.checked and not as_json:
        from .inference.reviews import explain

        click.echo(f"\n{explain(answer)}", err=True)
    if answer.stopped_by == "loop_guard":
        click.echo("The loop guard ended the answer where it began to repeat itself.", err=True)


def show_rows(as_json: bool, result: dict[str, Any]) -> None:
    if result:  # Of several processes, the first one prints.
        text = "{rows} rows in {output}: {trimmed} trimmed, {errors} with an error".format_map(result)
        show(as_json, result, text + f"\nReport: {result['report']}" * bool(result["report"]))


@main.command()
@click.option("--images", required=True, help="A folder, or a .txt file with a path on each line.")
@click.option("--prompt", default="Describe this image in detail.")
@click.option("--max-new-tokens", default=256)
@click.option("--sidecar", is_flag=True, help="Also write a .txt beside each image that has none.")
@rows_options
def caption(as_json: bool, **arguments: Any) -> None:
    """Caption many photographs. A rerun resumes."""
    show_rows(as_json, tokeneng.caption(**arguments))


@main.command()
@click.option("--images", required=True, help="The images' folder.")
@click.option("--captions", required=True, help="A table of images and captions: CSV, .xlsx, JSON or JSON Lines.")
@rows_options
def check(as_json: bool, **arguments: Any) -> None:
    """Run the self-check on captions that already exist. A rerun resumes."""
    show_rows(as_json, tokeneng.check(**arguments))


@main.command()
@click.argument("checkpoint")
@click.option("--host", default="127.0.0.1", help="Any address but loopback needs an API key.")
@click.option("--port", default=8000, type=click.IntRange(0, 65535), help="0 picks a free one.")
@click.option("--api-key", help="What clients must send.  [default: the variable TOKENENG_API_KEY]")
@click.option("--batch-size", default=8)
@runtime_option
@loading_options
def serve(**arguments: Any) -> None:
    """Answer OpenAI's chat completions with an export."""
    spare_torch(arguments)
    tokeneng.serve(**arguments)


@main.command()
@click.argument("checkpoint")
@click.option("--source", help="The model that a standalone export was made from.  [default: its Hub repository]")
@device_options
@click.option("--trust-remote-code", is_flag=True, help="Run code that is not tokeneng's own.")
@revision_option
@json_option
def verify(as_json: bool, **arguments: Any) -> None:
    """Prove that an export is whole, that its code is tokeneng's, and that its method runs."""
    result = tokeneng.verify(**arguments)
    show(as_json, result, "\n".join(f"ok  {name}: {finding}" for name, finding in result["checks"].items()))


@main.command("list")
@json_option
def list_(as_json: bool) -> None:
    """Show the models, methods and settings, and which pairs work."""
    found = tokeneng.list()
    lines = ["Models (or any Hub id or folder of these families)"]
    lines += [f"  {alias:23}{model['family']:17}{model['repo']}" for alias, model in found["models"].items()]
    for name, method in found["methods"].items():
        lines += ["", f"{name}: {method['summary']}"]
        lines += [f"  {key:19}{json.dumps(s['default']):7}{s['doc']}" for key, s in method["settings"].items()]
    lines += ["", "check can follow any other method, as in paint+check."]
    lines += ["Some models have defaults of their own; an export's card shows those in force.", "", "Formats"]
    lines += [" " * 19 + "".join(f"{name:12}" for name in found["methods"])]
    for family, methods in found["pairs"].items():
        lines += [f"  {family:17}" + "".join(f"{','.join(formats) or '-':12}" for formats in methods.values())]
    show(as_json, found, "\n".join(line.rstrip() for line in lines))


@main.command()
@click.argument("checkpoint")
@click.option("--image", required=True)
@click.option("--output", "-o", required=True, help="The PNG file to write.")
@click.option("--prompt", default="Describe this image.", help="The caption and SeeMe's and FastV's choice follow it.")
@click.option("--max-new-tokens", default=256, type=click.IntRange(1), help="For the self-check's caption.")
@click.option("--force", is_flag=True, help="Replace the output file.")
@loading_options
@json_option
def inspect(as_json: bool, **arguments: Any) -> None:
    """Draw the tokens that a method chooses, or the self-check's findings."""
    result = tokeneng.inspect(**arguments)
    findings = []
    if result["marked"]:
        counts = ", ".join(f"{count} {kind}" for kind, count in result["marked"].items())
        findings.append(f"{counts}, of {result['tokens']} tokens")
    if "things" in result:
        denied = sum(thing["denied"] for thing in result["things"])
        findings.append(f"{denied} of {len(result['things'])} things denied")
    show(as_json, result, f"Drew {result['output']}: {'; '.join(findings)}")


@main.command()
@click.argument("benchmark", metavar="chair|pope|mme|amber|custom")
@click.option("--answers", required=True, help="The answers' file, or for MME their folder.")
@truth_options
@json_option
def score(as_json: bool, **arguments: Any) -> None:
    """Score existing answers, by a benchmark's official rules or against your own truth."""
    from .cards.summary import score_lines

    result = tokeneng.score(**arguments)
    show(as_json, result, score_lines(result))


@main.command("eval")
@click.argument("benchmark", metavar="chair|pope|mme|amber|custom")
@click.argument("checkpoints", nargs=-1, required=True)
@generation_options
@click.option("--prompt", help="Replaces the request for a caption.")
@click.option("--output", "-o", default="tokeneng-results", help="The folder for answers, results and the report.")
@click.option("--write-card", is_flag=True, help="Add the results to each export's card.")
@click.option("--trust-remote-code", is_flag=True, help="Allow Hub ids, whose code will run.")
@json_option
def eval_(as_json: bool, **arguments: Any) -> None:
    """Measure exports beside their base model. A rerun resumes."""
    from .cards.summary import conditions, remarks, tables

    if "report" in (results := tokeneng.eval(**arguments)):  # Of several processes, the first one prints.
        lines = [tables(results), "", conditions(results), *remarks(results), f"Report: {results['report']}"]
        show(as_json, results, "\n".join(lines))


@main.command()
@model_option
@click.option("--method", required=True, help=f"{METHOD_HELP} auto compares them.")
@revision_option
@generation_options
@click.option("--share", type=float, help="For check: the share of things to deny.  [default: the model's]")
@click.option("--budget", default=30.0, help="Minutes.")
@click.option("--holdout", default=0.3, help="The share of images kept for the final check.")
@click.option("--output", "-o", help="The preset to write.  [default: METHOD-preset.json]")
@click.option("--results", default="tokeneng-results", help="The folder for answers, from which a rerun resumes.")
@click.option("--force", is_flag=True, help="Replace the preset.")
@json_option
def tune(as_json: bool, **arguments: Any) -> None:
    """Choose a method's settings on your own images, and write a preset. check needs no --truth."""
    from .cards.summary import markdown, trial_table

    result = tokeneng.tune(**arguments)
    lines = [result["conclusion"]]
    if "held_out" in result:
        lines = [markdown(trial_table(result["trials"])), "", *lines]
    lines += [f"The budget left {result['untried']} settings untried."] * bool(result["untried"])
    if result["preset"]:
        export = ["--model", arguments["model"], "--method", result["method"], "--preset", result["preset"]]
        lines.append(f"To export it: tokeneng export {shlex.join(export)}")
    show(as_json, result, "\n".join(lines))


def script() -> None:
    main(obj=OWN_PROCESS, prog_name="tokeneng")
