"""The command table, and the one place where errors and warnings become messages."""

import logging
import warnings

import typer

from ctvlp_cli.console import note
from ctvlp_cli.import_ import import_
from ctvlp_cli.label import label

app = typer.Typer(
    help="Train, evaluate and use CT vision-language models.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
)


@app.callback()
def _commands() -> None:
    pass


app.command("import")(import_)
app.command("label")(label)


class _NoteHandler(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        note(record.getMessage(), style="yellow" if record.levelno >= logging.WARNING else None)


def main(args: list[str] | None = None) -> None:
    """Run a command. Bad input exits 2 with its message and no traceback."""
    logger, handler = logging.getLogger("ctvlp"), _NoteHandler()
    logger.addHandler(handler)
    logger.setLevel(logging.INFO)
    try:
        with warnings.catch_warnings():
            warnings.showwarning = lambda message, *_, **__: note(f"Warning: {message}", style="yellow")
            app(args, prog_name="ctvlp")
    except ValueError as error:
        from ctvlp.errors import InputError

        if not isinstance(error, InputError):
            raise
        note(f"Error: {error}", style="red")
        raise SystemExit(2) from None
    finally:
        logger.removeHandler(handler)
