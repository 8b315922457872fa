"""The viewer's web server. It listens on loopback, under a secret path that keeps other users and other sites out."""

import asyncio
import itertools
import json
import logging
import re
import secrets
import shutil
import threading
import warnings
from collections.abc import AsyncIterator, Callable, Iterator
from concurrent.futures import CancelledError
from contextlib import contextmanager
from functools import partial
from importlib import metadata
from pathlib import Path
from typing import Annotated, Any, Literal

from fastapi import Body, FastAPI, HTTPException, Request, Response
from fastapi.responses import StreamingResponse
from pydantic import BaseModel, Field
from starlette.middleware.trustedhost import TrustedHostMiddleware
from starlette.requests import ClientDisconnect
from starlette.staticfiles import StaticFiles

from ctvlp.core.progress import Progress, Stages
from ctvlp.errors import InputError, InputWarning
from ctvlp.serving import server
from ctvlp.viewer.results import for_the_page
from ctvlp.viewer.viewing import Viewer

logger = logging.getLogger(__name__)

HEADERS = {
    "Content-Security-Policy": "default-src 'self'; img-src 'self' data: blob:; connect-src 'self' data: blob:; "
    "base-uri 'none'; form-action 'none'; frame-ancestors 'none'",
    "Referrer-Policy": "no-referrer",
}

Method = Literal["describe", "open", "predict", "scores", "explain", "search", "remove"]
"""The methods of `Viewer` that the page may call."""


class Arguments(BaseModel):
    """The arguments of a `Method`. The page sends only those that the method takes."""

    scan: int = 0
    label: str = Field("", max_length=10_000)
    text: str = Field("", max_length=10_000)
    other_patients: bool = False


@contextmanager
def listening(viewer: Viewer, port: int = 0) -> Iterator[server.Listening]:
    """Take a port, of which 0 is any that is free. The `address` is the page's."""
    secret = secrets.token_urlsafe(16)

    def build_app(uploads: Path) -> FastAPI:
        app = FastAPI(openapi_url=None)
        app.mount(f"/{secret}", _routes(viewer, uploads))
        app.add_middleware(TrustedHostMiddleware, allowed_hosts=[server.LOOPBACK, "localhost"])
        return app

    with server.listening(build_app, port=port, headers=HEADERS) as running:
        yield running._replace(address=f"{running.address}/{secret}/")


def _routes(viewer: Viewer, uploads: Path) -> FastAPI:
    app, niivue, upload_numbers = FastAPI(openapi_url=None), _niivue_module(), itertools.count(1)

    @app.get("/niivue.js")
    def library() -> Response:
        return Response(niivue, media_type="text/javascript")

    @app.post("/upload")
    async def upload(request: Request, name: str) -> Response:
        remedy = "Give its path to ctvlp view."
        if not 0 <= int(request.headers.get("content-length", -1)) <= server.LARGEST_UPLOAD_MB * 2**20:
            raise HTTPException(413, f"{name}: is larger than {server.LARGEST_UPLOAD_MB} MB. {remedy}")
        path = uploads / f"upload {next(upload_numbers)}" / server.upload_name(name, remedy)
        try:
            path.parent.mkdir()
            with path.open("wb") as file:
                async for chunk in request.stream():
                    file.write(chunk)
        except (OSError, ClientDisconnect) as error:
            shutil.rmtree(path.parent, ignore_errors=True)
            raise HTTPException(507, f"{name}: {getattr(error, 'strerror', 'was cut off')}. {remedy}") from None
        return StreamingResponse(_events(partial(viewer.add_upload, path=path)), media_type="application/x-ndjson")

    @app.post("/{method}")
    def call(method: Method, arguments: Annotated[Arguments, Body(default_factory=Arguments)]) -> Response:
        job = partial(getattr(viewer, method), **arguments.model_dump(exclude_unset=True))
        return StreamingResponse(_events(job), media_type="application/x-ndjson")

    @app.get("/images/{name}")
    def image(name: str) -> Response:
        if (data := viewer.images.pop(name, None)) is None:
            raise HTTPException(404, "The image is gone. Open the scan again.")
        return Response(data, media_type="application/octet-stream")

    app.mount("/", StaticFiles(directory=Path(__file__).with_name("static"), html=True))
    return app


def _niivue_module() -> str:
    """NiiVue as a JavaScript module, from its makers' Python package. That exports a notebook widget, not the class."""
    path = metadata.distribution("ipyniivue").locate_file("ipyniivue/static/widget.js")
    code = Path(str(path)).read_text(encoding="utf-8")
    if not (constructor := re.search(r'"Creating new Niivue instance".{0,200}?=new ([\w$]+)\(', code)):
        raise InputError("the viewer does not work with this release of ipyniivue", "Run: pip install 'ctvlp[view]'.")
    return f"{code}\nexport {{ {constructor[1]} as Niivue }};\n"


async def _events(job: Callable[[Stages], Any]) -> AsyncIterator[str]:
    """Lines of JSON: any number with a `stage` or a `warning`, and then one with the `result` or an `error`.

    A job that the page no longer waits for ends at its next step.
    """
    loop, abandoned = asyncio.get_running_loop(), threading.Event()
    lines: asyncio.Queue[str | None] = asyncio.Queue()

    def send(**event: Any) -> None:
        if abandoned.is_set():
            raise CancelledError
        loop.call_soon_threadsafe(lines.put_nowait, json.dumps(event, allow_nan=False) + "\n")

    loop.run_in_executor(server.WORKER, _run, job, send).add_done_callback(lambda _: lines.put_nowait(None))
    try:
        while line := await lines.get():
            yield line
    finally:
        abandoned.set()


def _run(job: Callable[[Stages], Any], send: Callable[..., None]) -> None:
    @contextmanager
    def stages(stage: str) -> Iterator[Progress]:
        send(stage=stage)
        yield lambda done, total: send(stage=stage, done=done, total=total)

    def show(message: Warning | str, category: type[Warning], *_: Any, **__: Any) -> None:
        if issubclass(category, InputWarning):
            send(warning=for_the_page(str(message)))
        else:
            logger.warning("%s", message)

    with warnings.catch_warnings(action="always", category=InputWarning):
        warnings.showwarning = show
        try:
            send(result=job(stages))
        except CancelledError:
            pass
        except (InputError, OSError) as error:
            send(error=for_the_page(str(error)))
        except Exception as error:  # such as a GPU out of memory: the next scan may well fit
            logger.error("%s: %s", type(error).__name__, error, exc_info=error)
            send(error=f"{type(error).__name__}: {error}")
