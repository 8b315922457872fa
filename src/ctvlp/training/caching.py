"""`ctvlp prepare`."""

import logging
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from datasets import Dataset, DatasetDict, concatenate_datasets

from ctvlp.core.files import StrPath, require_writable
from ctvlp.core.progress import Stages, unwatched
from ctvlp.data import VolumeCache, export_int8, fill_cache
from ctvlp.data.cache.folder import Fill, PreparedFolder
from ctvlp.data.cache.workers import Failure
from ctvlp.data.dataset.rows import scan_of
from ctvlp.data.manifest.columns import is_on_hub
from ctvlp.data.manifest.findings import label_lists
from ctvlp.data.manifest.io import origins, read_sidecar
from ctvlp.errors import InputError, RecipeError
from ctvlp.inference import load_processor
from ctvlp.models.registry import HEADS
from ctvlp.training.assembly import build_grid, plan_model
from ctvlp.training.recipes import ADAPT_PRESET, DataSettings, Recipe
from ctvlp.training.studies import all_studies, findings_to_train

logger = logging.getLogger(__name__)


def prepare_cache(
    recipe: Recipe | StrPath | Sequence[Recipe | StrPath],
    data: Sequence[StrPath],
    *,
    out: StrPath | None = None,
    shard: tuple[int, int] | None = None,
    scans_only: bool = False,
    workers: int | None = None,
    export: StrPath | None = None,
    overwrite: bool = False,
    stages: Stages = unwatched,
) -> dict[str, Any]:
    """Resample the scans of every split, going on past bad ones. Running it again continues.

    Args:
        recipe: A recipe or a model's folder; or several, so that each scan is downloaded once for all their grids.
        data: Manifests.
        out: Fill this folder, which then stands alone, and not the cache. Scans on the Hub need it.
        shard: (I, N): do only the I-th of N shares of the scans, counting from 1, and no reports.
        scans_only: Leave what the method computes from the reports to training, which may have a GPU.
        workers: Processes; by default one a core.
        export: A folder for 8-bit NIfTI copies.
        overwrite: Replace exported files that differ, or a manifest in `out` that has been edited.
        stages: Opens a progress callback for each stage.

    Returns:
        The folder as `cache`, the counts `written` and `reused`, and `failures`. With `out` also its `manifest`, which
        is None while other shards have rows `pending`.

    Example:
        >>> prepare_cache(load_recipe("t3d"), ["manifest.csv"], out="prepared")["manifest"]
        '/data/prepared/manifest.csv'
    """
    recipes: list[Any] = list(recipe) if isinstance(recipe, list | tuple) else [recipe]
    number, shares = shard or (1, 1)
    if not 1 <= number <= shares:
        raise InputError(f"there is no shard {number}/{shares}", f"Count from 1/{shares} to {shares}/{shares}.")
    if export is not None and (out is not None or shares > 1 or len(recipes) > 1):
        raise InputError("--export takes one recipe, and neither --out nor --shard", "Export in a separate run.")
    if export is not None:
        require_writable(export)
    for one in recipes:
        if isinstance(one, Recipe):
            _require_grid(one, exports=export is not None)
    # A prepared folder keeps every finding, whichever this recipe trains on.
    settings = recipes[0].data if isinstance(recipes[0], Recipe) and out is None else DataSettings()
    studies = all_studies(data, settings, require=("volume",), need_split=False)
    caches, fills, report_steps = zip(*(_preparation(one, studies) for one in recipes), strict=True)
    every = concatenate_datasets(list(studies.values()))
    share = every if shares == 1 else every.select(range(min(number - 1, len(every)), len(every), shares))
    failed: dict[str, str] = {}

    def note(failures: Sequence[Failure]) -> None:
        for failure in failures:
            if failure.path not in failed:
                failed[failure.path] = failure.message
                logger.error("Error: %s", failure.message)

    folder = None if out is None else PreparedFolder.open(out, fills)
    if folder is None and (address := next(filter(is_on_hub, every["volume"][:]), None)):
        scan_of({"volume": address})  # raises, with the remedy
    result: dict[str, Any] = {"cache": str(folder.path if folder else caches[0].directory), "written": 0, "reused": 0}
    for fill in [folder.fill] if folder else [partial(fill, must_store=True) for fill in fills]:
        with stages("Reading scans") as progress:
            report = fill(share, workers=workers, progress=progress)
        result["written"] += report.written
        result["reused"] += report.reused
        note(report.failures)
    if folder:
        pending = folder.finish(every, _sidecar(data, every), overwrite=overwrite)
        is_written = not pending and folder.manifest.exists()
        result |= {"manifest": str(folder.manifest) if is_written else None, "pending": pending}
    if export is not None:
        with stages("Exporting") as progress:
            options = {"origins": origins(data), "overwrite": overwrite, "workers": workers, "progress": progress}
            note(export_int8(studies, caches[0], export, **options).failures)  # type: ignore[arg-type]
    for prepare_reports in () if scans_only or shares > 1 else filter(None, report_steps):
        for split, rows in studies.items():
            if split != "test" and any(rows["report"][:]):
                with stages(f"Preparing {split} reports") as progress:
                    prepare_reports(rows, progress=progress)
    return result | {"failures": [{"volume": path, "message": message} for path, message in failed.items()]}


def _require_grid(recipe: Recipe, *, exports: bool) -> None:
    if recipe.method in HEADS and (exports or "size" not in recipe.processor):
        cause = f"a {recipe.classes.config.recipe} has no grid of its own to {'export' if exports else 'prepare'}"
        raise RecipeError(cause, "Run `ctvlp prepare` with its pretrained model's recipe: MODEL/recipe.yaml.")
    if recipe.preset == ADAPT_PRESET and "size" not in recipe.user_settings.get("processor", {}):
        cause = f"the {ADAPT_PRESET} preset takes its grid from the model that it starts from"
        raise RecipeError(cause, "Give that model's folder in place of the recipe: `ctvlp prepare MODEL --data ...`.")


def _preparation(recipe: Recipe | StrPath, studies: DatasetDict) -> tuple[VolumeCache, Fill, Callable[..., Any] | None]:
    """A model's cache, the function that fills it, and any function that computes columns from the reports."""
    if not isinstance(recipe, Recipe):
        saved = load_processor(recipe)
        cache = VolumeCache(saved.feature_extractor)
        return cache, partial(saved.fill_cache, cache=cache), None
    cache = VolumeCache(build_grid(recipe))
    if recipe.method in HEADS:  # one that reads text needs its language model to be built, and caches only scans
        head = recipe.classes.processor
        fill = fill_cache if head.needs_report else head(cache.volume_processor).fill_cache
        return cache, partial(fill, cache=cache), None
    config, processor = plan_model(recipe, findings_to_train(studies, recipe.data))
    return cache, partial(processor.fill_cache, cache=cache), partial(processor.prepare, config=config)


def _sidecar(data: Sequence[StrPath], rows: Dataset) -> dict[str, Any]:
    """Splits and the masks' labels are in the rows by now, so little is left to merge from several manifests."""
    sidecars = list(map(read_sidecar, data))
    scored_as = {name: labels for sidecar in sidecars for name, labels in sidecar.get("scored_as", {}).items()}
    merged = {**label_lists(rows), "origins": origins(data), "scored_as": scored_as or None}
    return (sidecars[0] if len(sidecars) == 1 else {}) | merged
