"""The command table, and the one place where errors and warnings become messages."""

import atexit
import gc
import io
import logging
import os
import sys
import warnings
from collections.abc import Callable
from functools import cache, partial
from importlib.metadata import version
from typing import Annotated, Any

import typer
from typer.core import TyperCommand

from ctvlp_cli.console import discard, note
from ctvlp_cli.data.check import check
from ctvlp_cli.data.import_ import import_
from ctvlp_cli.data.prepare import cache_app, prepare
from ctvlp_cli.data.reports import concepts, label, review
from ctvlp_cli.hub import convert, fetch, publish
from ctvlp_cli.start import demo, doctor
from ctvlp_cli.train import train
from ctvlp_cli.use.classify import classify
from ctvlp_cli.use.deploy import calibrate, export
from ctvlp_cli.use.evaluate import benchmark, evaluate
from ctvlp_cli.use.explain import explain
from ctvlp_cli.use.index import embed, search
from ctvlp_cli.use.report import report
from ctvlp_cli.use.segment import segment
from ctvlp_cli.use.serve import serve
from ctvlp_cli.use.view import view


class _Command(TyperCommand):
    def invoke(self, context: Any) -> Any:
        from ctvlp_cli.checks import check_arguments

        check_arguments(str(self.name), context.params)
        return super().invoke(context)


app = typer.Typer(
    help="Train, evaluate and use CT vision-language models.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
)


@app.callback(invoke_without_command=True)
def _options(show_version: Annotated[bool, typer.Option("--version", help="Print the version.")] = False) -> None:
    if show_version:
        print(f"ctvlp {version('ctvlp')}")
        raise typer.Exit


_COMMANDS: dict[str, list[Callable[..., None]]] = {
    "Get started": [demo, doctor],
    "Use a model on your scans": [convert, classify, calibrate, report, segment, explain, embed, search, view, serve],
    "Adapt a model to your reports": [import_, check, label, review, train, evaluate],
    "Research and share": [benchmark, prepare, concepts, publish, export, fetch],
}
for _panel, _commands in _COMMANDS.items():
    for _command in _commands:
        app.command(_command.__name__.rstrip("_"), cls=_Command, rich_help_panel=_panel)(_command)
app.add_typer(cache_app, name="cache", rich_help_panel="Research and share")


def _with_plain_flags(command: Any) -> Any:
    """Typer's help shows a flag as `<bool>`, as if it took a value."""
    for parameter in command.get_params(typer.Context(command)):
        if getattr(parameter, "is_flag", False):
            parameter.metavar = ""
    for subcommand in getattr(command, "commands", {}).values():
        _with_plain_flags(subcommand)
    return command


class _NoteHandler(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        note(record.getMessage(), style="yellow" if record.levelno >= logging.WARNING else None)


def _off_stdout(record: logging.LogRecord) -> bool:
    """DeepSpeed logs to stdout, which is for results. Wherever it is installed, saving a model imports it."""
    if record.funcName != "get_accelerator":
        note(record.getMessage())
    return False


def _flush_results() -> None:
    try:
        sys.stdout.flush()
    except OSError:
        discard(sys.stdout)
        raise


def main(args: list[str] | None = None) -> None:
    """Run a command. Bad input exits 2 with its message and no traceback."""
    if args is None:  # run as a program. A full garbage collection walks all that torch and transformers have imported.
        gc.set_threshold(10_000, 10, 100)
        atexit.register(gc.freeze)
    for library in ("HUB", "DATASETS"):  # their bars would tear ours
        os.environ.setdefault(f"HF_{library}_DISABLE_PROGRESS_BARS", "1")
    if isinstance(sys.stdout, io.TextIOWrapper):  # a path need not be text in the terminal's encoding
        sys.stdout.reconfigure(errors="backslashreplace")
    logger, handler = logging.getLogger("ctvlp"), _NoteHandler()
    note_once = cache(partial(note, style="yellow"))
    logging.getLogger("DeepSpeed").addFilter(_off_stdout)
    logger.addHandler(handler)
    logger.setLevel(logging.INFO)
    try:
        with warnings.catch_warnings():
            warnings.showwarning = lambda message, *_, **__: note_once(f"Warning: {message}")
            try:
                _with_plain_flags(typer.main.get_command(app))(args, prog_name="ctvlp")
            finally:
                _flush_results()
    except BrokenPipeError:
        raise SystemExit(1) from None
    except OSError as error:
        if error.errno is None:
            raise
        place = f"{error.filename}: " if error.filename else ""
        note(f"Error: {place}{error.strerror}. Check the path, your permissions and the free space.", style="red")
        raise SystemExit(2) from None
    except ValueError as error:
        from ctvlp.errors import InputError

        if not isinstance(error, InputError):
            raise
        note(f"Error: {error}", style="red")
        raise SystemExit(2) from None
    finally:
        logger.removeHandler(handler)
