"""The web server of `ctvlp serve` and `ctvlp view`: its uploads, its log, and the thread that runs the models."""

import logging
import signal
import socket
import subprocess
import sys
import tempfile
import threading
import time
import traceback
import warnings
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import NamedTuple

import uvicorn
from fastapi import FastAPI, HTTPException

from ctvlp.errors import InputError

LOOPBACK = "127.0.0.1"
LARGEST_UPLOAD_MB = 4096
UPLOAD_SUFFIXES = (".nii", ".nii.gz", ".zip", ".dcm")
"""Not NRRD or MetaImage, whose headers can point to any other file on the disk."""

WORKER = ThreadPoolExecutor(1, "model")
"""Runs every job. It is one thread, since the jobs share their models and the process's warning filters."""

_REMOVE_AT_EOF = "import shutil, sys; sys.stdin.read(); shutil.rmtree(sys.argv[1], ignore_errors=True)"


class Listening(NamedTuple):
    """A server that has its port. `run()` answers requests until a signal comes, or `server.should_exit` is set."""

    address: str
    server: uvicorn.Server
    run: Callable[[], None]


@contextmanager
def listening(
    build_app: Callable[[Path], FastAPI],
    host: str = LOOPBACK,
    port: int = 0,
    headers: Mapping[str, str] | None = None,
    grace_seconds: int = 1,
) -> Iterator[Listening]:
    """Take a port for an app.

    Args:
        build_app: Is given a private folder for uploads, which is removed however the process ends.
        host: The address to listen on.
        port: 0 takes any that is free.
        headers: Added to every response.
        grace_seconds: How long the requests under way may take once the server is told to stop.
    """
    is_ipv6 = ":" in host
    try:
        listener = socket.create_server((host, port), family=socket.AF_INET6 if is_ipv6 else socket.AF_INET)
    except OSError as error:
        raise InputError(f"cannot listen on port {port}: {error.strerror}", "Give another with --port.") from None
    with listener, tempfile.TemporaryDirectory(prefix="ctvlp-uploads-") as uploads, ExitStack() as stack:
        # The pipe closes when this process ends, also by SIGKILL or a crash, which no handler sees.
        remover = [sys.executable, "-I", "-S", "-c", _REMOVE_AT_EOF, uploads]
        stack.enter_context(subprocess.Popen(remover, stdin=subprocess.PIPE, start_new_session=True))
        all_headers = {"Cache-Control": "no-store", "X-Content-Type-Options": "nosniff", **(headers or {})}
        config = uvicorn.Config(
            build_app(Path(uploads)),
            log_config=None,
            log_level="error",
            headers=list(all_headers.items()),
            timeout_graceful_shutdown=grace_seconds,
        )
        server = uvicorn.Server(config)
        for name in ("SIGTERM", "SIGHUP") if threading.current_thread() is threading.main_thread() else ():
            if (number := getattr(signal, name, None)) and signal.getsignal(number) != signal.SIG_IGN:  # as by nohup
                previous = signal.signal(number, lambda *_: setattr(server, "should_exit", True))
                stack.callback(signal.signal, number, previous)
        address = f"http://{f'[{host}]' if is_ipv6 else host}:{listener.getsockname()[1]}"
        yield Listening(address, server, partial(server.run, [listener]))


def upload_name(name: str, remedy: str) -> str:
    """The name to save an upload under. A kind of file that is not taken gets status 415, with the `remedy`."""
    if not name.lower().endswith(UPLOAD_SUFFIXES) or "\0" in name:
        raise HTTPException(415, f"{name}: an upload must be one of {', '.join(UPLOAD_SUFFIXES)}. {remedy}")
    return Path(name).name.encode(errors="replace")[-200:].decode(errors="ignore")


def log(message: str) -> None:
    """Write a line to stderr. It does not use `logging`, which is turned off while a scan is read.

    Log no file name, DICOM value or exception's message, as those can identify a patient.
    """
    with suppress(OSError):
        sys.stderr.write(f"{time.strftime('%Y-%m-%d %H:%M:%S')} {message}\n")


def log_failure(what: str, error: BaseException) -> None:
    log(f"{what} failed with {type(error).__name__}:\n{''.join(traceback.format_tb(error.__traceback__))}")


@contextmanager
def libraries_silenced() -> Iterator[None]:
    """Drop all warnings and `logging`'s messages below errors, since readers name files and quote headers there."""
    logging.disable(logging.WARNING)
    try:
        with warnings.catch_warnings(action="ignore"):
            yield
    finally:
        logging.disable(logging.NOTSET)
