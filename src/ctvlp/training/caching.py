"""`ctvlp prepare`."""

import logging
from collections.abc import Sequence
from typing import Any

from ctvlp.core.files import StrPath, require_writable
from ctvlp.core.progress import Stages, unwatched
from ctvlp.data import VolumeCache, export_int8, fill_cache
from ctvlp.data.cache.workers import Failure
from ctvlp.data.manifest.sidecar import origins
from ctvlp.errors import RecipeError
from ctvlp.models.registry import HEADS
from ctvlp.training import unreadable
from ctvlp.training.assembly import build_grid, build_processor
from ctvlp.training.loop.failures import blamed_on_settings
from ctvlp.training.recipes import Recipe
from ctvlp.training.studies import all_studies, findings_to_train

logger = logging.getLogger(__name__)


def prepare_cache(
    recipe: Recipe,
    data: Sequence[StrPath],
    *,
    workers: int | None = None,
    export: StrPath | None = None,
    overwrite: bool = False,
    stages: Stages = unwatched,
) -> dict[str, Any]:
    """Fill the caches for every split, going on past bad scans. `export` is a folder for 8-bit NIfTI copies."""
    is_head = recipe.method in HEADS
    if is_head and (export is not None or "size" not in recipe.processor):
        cause = (
            f"a {recipe.classes.config.recipe} has no grid of its own to {'prepare' if export is None else 'export'}"
        )
        raise RecipeError(cause, "Run `ctvlp prepare` with its pretrained model's recipe: MODEL/recipe.yaml.")
    studies = all_studies(data, recipe.data, require=("volume",))
    if export is not None:
        require_writable(export)
    with blamed_on_settings(recipe.own):
        grid = build_grid(recipe)
        if not is_head:
            config = recipe.classes.config(**recipe.model)
            processor = build_processor(recipe, findings_to_train(studies, recipe.data), needs_text=False)
            fill = processor.fill_cache
        else:  # a head that reads text cannot be built without its language model, and caches only scans
            head = recipe.classes.processor
            fill = fill_cache if head.needs_report else head(grid).fill_cache
    cache, written, reused = VolumeCache(grid), 0, 0
    failed: dict[str, str] = {}

    def note(failures: Sequence[Failure]) -> None:
        for failure in failures:
            if failure.path not in failed:
                failed[failure.path] = failure.message
                logger.error("Error: %s", failure.message)

    for split, rows in studies.items():
        with stages(f"Reading {split} scans") as progress:
            report = fill(rows, cache, workers=workers, progress=progress, must_store=True)
        written, reused = written + report.written, reused + report.reused
        note(report.failures)
        unreadable.remember((failure.path for failure in report.failures), cache)
    if export is not None:
        with stages("Exporting") as progress:
            exported = export_int8(
                studies, cache, export, origins=origins(data), overwrite=overwrite, workers=workers, progress=progress
            )
            note(exported.failures)
    for split, rows in studies.items():
        if split != "test" and not is_head and any(rows["report"][:]):
            with stages(f"Preparing {split} reports") as progress:
                processor.prepare(rows, config, progress)
    failures = [{"volume": path, "message": message} for path, message in failed.items()]
    return {"cache": str(cache.directory), "written": written, "reused": reused, "failures": failures}
