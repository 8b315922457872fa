"""The HTTP API. Its fields are the commands' options, and its answers are the rows of their tables."""

import asyncio
import json
import secrets
import shutil
import tempfile
import time
from collections.abc import Callable, Coroutine
from functools import lru_cache, partial
from importlib.metadata import version
from pathlib import Path
from typing import Annotated, Any

from fastapi import APIRouter, Depends, FastAPI, File, Request, Response, UploadFile
from fastapi.exceptions import RequestValidationError
from fastapi.responses import JSONResponse
from fastapi.routing import APIRoute
from fastapi.security import HTTPBearer
from fastapi_offline import FastAPIOffline
from pydantic import BaseModel, Field, model_validator
from starlette.exceptions import HTTPException
from starlette.middleware.body_limit import RequestBodyLimitMiddleware

from ctvlp.data.manifest.columns import READING_COLUMNS
from ctvlp.errors import InputError
from ctvlp.inference.batch.inputs import list_scans
from ctvlp.inference.batch.table import Job, Line, table_lines
from ctvlp.serving.server import LARGEST_UPLOAD_MB, WORKER, log, log_failure, upload_name
from ctvlp.serving.service import Service
from ctvlp.volumes import ScanFile

LONGEST_QUEUE = 32
Handler = Callable[[Request], Coroutine[Any, Any, Response]]
Text = Annotated[str, Field(max_length=2000)]
Texts = Annotated[list[Text], Field(max_length=500)]


def _optional(description: str, **limits: Any) -> Any:
    """Without a blank example, the form at /docs would send "string" or 0, and so declare an intercept."""
    return Field(None, description=description, examples=[""], **limits)


class ScanFields(BaseModel, extra="forbid"):
    scan: list[UploadFile] = Field(description="One file: NIfTI, a multi-frame DICOM file, or DICOM in a zip file.")
    model: Text | None = _optional("One of the served models. Default: those that cover the scan.")
    force: bool = Field(False, description="Give results for unfit scans and unlearned labels too, with notes.")
    series: Text | None = _optional("The DICOM series: its UID, its number or words of its description.")
    spacing: Text | None = _optional('In mm: "0.7 0.7 1.5".')
    orientation: Text | None = _optional("Such as LPS.")
    slope: float | None = _optional("Stored values to HU.")
    intercept: float | None = _optional("Stored values to HU.")
    intensity: Text | None = _optional("hu, or the values' scale.")

    @model_validator(mode="before")
    @classmethod
    def _from_form(cls, fields: dict[str, Any]) -> dict[str, Any]:
        """A name may have hyphens, as an option does. A blank field, which forms send, counts as left out."""
        return {name.replace("-", "_"): value for name, value in fields.items() if value not in ("", [""], [], None)}


class LabelFields(ScanFields):
    label: Texts = Field([], description="A finding in words; repeat it. Default: the model's.")
    threshold: float | None = _optional("The score from which a finding is present.")


class ClassifyFields(LabelFields):
    prompts: Texts = Field([], description="Twice: the present and the absent sentence, with {} for the label.")
    exclusive: bool = Field(False, description="The labels are classes: scores sum to 1.")
    burden: bool = Field(False, description="Also score how much of each finding there is.")


class ReportFields(LabelFields):
    question: Texts = Field([], description="Answer this in place of a draft; repeat it.")
    templated: bool = Field(False, description="Use a template, even with a reporter.")
    beams: int = Field(1, ge=1, le=16, description="The width of a beam search.")
    temperature: float = Field(0, description="Above 0, sample each word.")
    seed: int = Field(0, ge=0, lt=2**32, description="For sampling.")
    max_new_tokens: int | None = _optional("Default: the model's limit.", ge=1, le=4096)
    prompt: Text | None = _optional("An instruction in place of the model's.")


def build_api(
    service: Service, token: str, uploads: Path, max_upload_mb: int = LARGEST_UPLOAD_MB, max_queue: int = LONGEST_QUEUE
) -> FastAPI:
    """The app of `ctvlp serve`. Only its documentation, at /docs and /openapi.json, is served without the token."""
    app = FastAPIOffline(
        title="ctvlp",
        version=version("ctvlp"),
        description="Each answer is the rows of a command's table. A row without a result has the reason in `error`. "
        f"A request may hold {max_upload_mb} MB (else status 413), and {max_queue} are taken at once (else 503).",
        redoc_url=None,
        swagger_ui_parameters={"validatorUrl": None},  # the default sends the page's address to swagger.io
    )
    app.add_middleware(RequestBodyLimitMiddleware, max_body_size=max_upload_mb * 2**20)
    router = APIRouter(
        route_class=_guarded_route(token, max_queue),
        dependencies=[Depends(HTTPBearer())],
        responses={422: {"description": "A field is wrong. `detail` says why."}},
    )

    @lru_cache(32)
    def jobs_for(action: str, options: str) -> list[Job]:
        """Checking the labels can take as long as reading a small scan, and clients repeat their options."""
        return getattr(service, action)(**json.loads(options))

    async def answer(action: str, fields: ScanFields) -> list[Line]:
        return await asyncio.wrap_future(WORKER.submit(_rows, partial(jobs_for, action), fields, uploads))

    @router.post("/classify")
    async def classify(fields: Annotated[ClassifyFields, File()]) -> list[Line]:
        """Score findings, as `ctvlp classify` does. A call is `LABEL present`, 1 or 0."""
        return await answer("classify", fields)

    @router.post("/report")
    async def report(fields: Annotated[ReportFields, File()]) -> list[Line]:
        """Draft a report or answer questions, as `ctvlp report` does. The draft is `generated_text`."""
        return await answer("report", fields)

    @router.post("/embed")
    async def embed(fields: Annotated[ScanFields, File()]) -> list[Line]:
        """Give the unit vector that `ctvlp embed` would index, as `embedding`."""
        return await answer("embed", fields)

    @router.get("/models")
    async def models() -> dict[str, list[str]]:
        """List the models that can classify, report, embed and segment. Masks are sent by DICOM only."""
        return {action: list(able) for action, able in service.pipelines.items()}

    app.include_router(router)
    return app


def _rows(make_jobs: Callable[[str], list[Job]], fields: ScanFields, uploads: Path) -> list[Line]:
    if len(fields.scan) > 1:
        raise InputError(f"{len(fields.scan)} files were sent", "Send one. Put DICOM in a zip file.", source="scan")
    name = upload_name(fields.scan[0].filename or "", "Convert the scan, or put DICOM in a zip file.")
    options = fields.model_dump(exclude={"scan"}, exclude_defaults=True)
    reading = {option: options.pop(option) for option in READING_COLUMNS if option in options}
    ScanFile(name, **reading)  # refuses a malformed option
    jobs = make_jobs(json.dumps(options))
    with tempfile.TemporaryDirectory(dir=uploads) as folder:
        with Path(folder, name).open("wb") as copy:
            shutil.copyfileobj(fields.scan[0].file, copy, 2**20)
        lines = table_lines(jobs, list_scans([copy.name], reading=reading))
    return [line | {key: line[key].replace(f"{folder}/", "") for key in ("volume", "notes", "error")} for line in lines]


def _guarded_route(token: str, max_queue: int) -> type[APIRoute]:
    """Routes that check the token and the queue before they read a request's body, which a dependency cannot."""
    queue: set[int] = set()

    async def respond(handle: Handler, request: Request) -> Response:
        scheme, _, given = request.headers.get("Authorization", "").partition(" ")
        if scheme.lower() != "bearer" or not secrets.compare_digest(given.strip().encode(), token.encode()):
            return _error(401, "Send the header `Authorization: Bearer TOKEN`.", {"WWW-Authenticate": "Bearer"})
        if request.method == "POST" and len(queue) >= max_queue:
            return _error(503, f"The queue is full ({max_queue} requests). Try again.", {"Retry-After": "5"})
        queue.add(id(request))
        try:
            return await handle(request)
        except RequestValidationError as error:
            causes = (f"{'.'.join(map(str, one['loc'][1:]))}: {one['msg']}." for one in error.errors())
            return _error(422, f"{' '.join(causes)} The fields are listed at /docs.")
        except InputError as error:
            return _error(422, str(error))
        except HTTPException as error:
            return _error(error.status_code, error.detail)
        except Exception as error:  # such as a GPU out of memory: the next scan may well fit
            log_failure("A request", error)
            return _error(500, f"{type(error).__name__}: {error}")
        finally:
            queue.discard(id(request))

    class GuardedRoute(APIRoute):
        def get_route_handler(self) -> Handler:
            return partial(self.logged, super().get_route_handler())

        async def logged(self, handle: Handler, request: Request) -> Response:
            began = time.monotonic()
            response = await respond(handle, request)
            log(f"{request.method} {self.path} {response.status_code} in {time.monotonic() - began:.2f} s")
            return response

    return GuardedRoute


def _error(status: int, detail: str, headers: dict[str, str] | None = None) -> Response:
    return JSONResponse({"detail": detail}, status, headers)
