"""Whether a score comes from its finding: erasure of the lesion or organ, and side accuracy."""

import re
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from itertools import chain, islice
from typing import Any

import numpy as np
import pandas as pd
import torch
from datasets import Dataset
from scipy import ndimage

from ctvlp.core.progress import Stages, unwatched
from ctvlp.data import VolumeCache
from ctvlp.data.dataset.rows import Row, has_organ_mask, labels_of, organs_in, segmentation_of
from ctvlp.data.manifest.segmentation_labels import has_segmentation, labels_in
from ctvlp.errors import VolumeError, warn
from ctvlp.evaluation.cohort import Cohort
from ctvlp.evaluation.localisation import lesion_of
from ctvlp.evaluation.metrics.bootstrap import Floats, Metrics, Sample, hits, mean_of_defined, ratio, under
from ctvlp.evaluation.metrics.ranking import Ranking
from ctvlp.evaluation.options import Options
from ctvlp.evaluation.predictions import Predictions
from ctvlp.inference.journal import Journal, row_key
from ctvlp.inference.placement import map_sharded
from ctvlp.reports import Vocabulary, has_sided_anatomy, plain_text, swap_sides
from ctvlp.reports.sections import split_sections
from ctvlp.volumes import Resampled
from ctvlp.volumes.mask_formats.totalsegmentator import LABEL_NAMES, structures_of
from ctvlp.volumes.spatial.resampling import unpadded

FAT_HU = -100
_ALIKE_HU = 50
_SURVIVE_ERASURE = (
    *("Cardiomegaly", "Hiatal hernia", "Hepatomegaly", "Splenomegaly", "Prostatomegaly", "Pancreatic atrophy"),
    *("Abdominal aortic aneurysm", "Bowel obstruction", "Pleural effusion"),
)
"""A filled organ keeps its outline, and so these findings. An effusion lies outside the lung's mask."""
COLUMNS = ["row", "kind", "finding", "truth", "erased", "is_target", "before", "after"]
_SIDE_WORD = re.compile(r"\b(?:left|right|bilateral|both)(?=(?:ly)?\b)")

Edit = tuple[str, str, list[str], list[str], np.ndarray | None, int]
"""The kind, the place's name, the findings to score, those that it is the target of, its voxels and their new HU."""


def erasure_table(
    score: Callable[[list[Resampled]], Any],
    rows: Dataset,
    findings: Sequence[str],
    cache: VolumeCache | Any,
    *,
    organs: Mapping[str, str] | None = None,
    limit: int = Options.erase,
    seed: int = 0,
    batch_size: int = 1,
    stages: Stages = unwatched,
    journal: Journal | None = None,
) -> pd.DataFrame:
    """Score scans before and after each edit. `erasure_metrics` summarises the table.

    A lesion of the `segmentation` is filled with the median HU around it; the control is the same shape and HU in
    other tissue of that density. Each organ of the `organ_mask` is filled with fat; the controls are the other organs.

    Args:
        score: From a batch of scans to log-odds of shape (scans, findings).
        rows: A split from `load_studies`, with masks and a column for each finding.
        findings: The columns that `score` gives.
        cache: Reads the scans, on the model's grid.
        organs: Each finding's organ. By default the vocabulary's, without findings of size or shape.
        limit: At most this many scans are edited, drawn by `seed`.
        seed: Also places the controls.
        batch_size: The scans that `score` takes at once.
        stages: Opens a progress callback for each stage.
        journal: Keeps each scan's lines, so that a run that was killed can go on.

    Returns:
        A line for each `row`, `finding` and `erased` place: its `kind` ("lesion" or "organ"), the `truth`, whether it
        `is_target`, and the score `before` and `after`. That is NaN where a lesion or its control is not on the grid.

    Example:
        ```python
        from ctvlp.inference import ZeroShotScorer

        scorer, cache = ZeroShotScorer(embedder), VolumeCache(processor.feature_extractor)
        table = erasure_table(
            lambda scans: scorer.logits(embedder.scans(scans), ["Emphysema"]), studies["test"], ["Emphysema"], cache
        )
        ```
    """
    if organs is None:
        vocabulary = Vocabulary.default()
        surviving = set(map(vocabulary.canonical, _SURVIVE_ERASURE))
        known = (name for name in findings if vocabulary.canonical(name) not in surviving)
        organs = {name: organ for name in known if (organ := vocabulary.organ_of(name))}
    shuffled = np.random.default_rng(seed).permutation(len(rows)).tolist()
    has_masks = {"organ_mask", "segmentation"}.intersection(rows.column_names)
    masked = (index for index in shuffled if (organs and has_organ_mask(rows[index])) or has_segmentation(rows[index]))
    chosen = sorted(islice(masked, limit if has_masks else 0))

    def lines_of(index: int) -> list[Any]:
        """The row's lines, after the error of each mask that cannot be read."""
        row, rng = rows[index], np.random.default_rng([seed, index])
        scan, edits, errors = cache.load(row), list[Edit](), []
        for mask_edits in (_lesion_edits(row, scan, findings, rng), _organ_edits(row, cache, organs)):
            try:
                edits += mask_edits
            except VolumeError as error:
                errors.append(str(error))
        if not edits:
            return errors
        scans = chain([scan], (_filled(scan, place, hu) for *_, place, hu in edits))
        batches = iter(lambda: list(islice(scans, batch_size)), [])
        before, *edited = (dict(zip(findings, one, strict=True)) for batch in batches for one in score(batch).tolist())
        lines = []
        for (kind, erased, names, targets, place, _), scores in zip(edits, edited, strict=True):
            for name in names:
                after = np.nan if place is None else scores[name]
                lines.append([index, kind, name, row[name], erased, name in targets, before[name], after])
        return errors + lines

    def resumed_lines_of(index: int) -> list[Any]:
        if journal is None or (key := row_key(rows[index])) is None:
            return lines_of(index)
        if (lines := journal.found.get(key := f"{index} {key}")) is None:
            journal.add(key, lines := lines_of(index))
        return lines

    if not chosen:
        return pd.DataFrame(columns=COLUMNS)
    with stages("Erasing") as progress:
        found = map_sharded(lambda share: [resumed_lines_of(chosen[i]) for i in share], len(chosen), 1, progress)
    table = pd.DataFrame([line for line in chain(*found) if not isinstance(line, str)], columns=COLUMNS)
    if errors := [line for line in chain(*found) if isinstance(line, str)]:
        table.attrs["note"] = f"Erasure leaves out {len(errors):,} masks that cannot be read on the model's grid."
        warn(f"{table.attrs['note']} The first: {errors[0]}")
    return table


def _filled(scan: Resampled, place: np.ndarray | None, hu: int) -> Resampled:
    return scan if place is None else replace(scan, voxels=scan.voxels.masked_fill(torch.from_numpy(place), hu))


def _organ_edits(row: Row, cache: VolumeCache, organs: Mapping[str, str]) -> Iterator[Edit]:
    if not organs or not has_organ_mask(row):
        return
    is_declared = isinstance(labels_of(row, "organ_labels"), Mapping)
    names = list(dict.fromkeys([*organs_in(row), *(() if is_declared else organs.values())]))
    masks: Any = cache.load_organs(row, names)
    shown = {name: mask for name, mask in zip(names, masks, strict=True) if mask.any()}
    if len(shown) > 1 and (findings := [name for name, organ in organs.items() if organ in shown]):
        for erased, mask in shown.items():
            yield "organ", erased, findings, [name for name in findings if organs[name] == erased], mask, FAT_HU


def _lesion_edits(row: Row, scan: Resampled, findings: Sequence[str], rng: np.random.Generator) -> Iterator[Edit]:
    present = [name for name in findings if row[name] == 1]
    if not present or (marked := segmentation_of(row, scan)) is None:
        return
    structures = set(LABEL_NAMES["v2"].values())
    if of_organs := [label for label, name in labels_in(row).items() if structures_of(name) & structures]:
        marked = np.where(np.isin(marked, of_organs), 0, marked)
    is_barred = np.ones(marked.shape, bool)
    unpadded(is_barred, scan.affine, scan.source_extent)[...] = False
    is_inside = ~is_barred
    is_barred |= ndimage.maximum_filter(marked > 0, 3)
    # An outline without a finding's name is that of all the findings present.
    outlines: dict[bytes, tuple[np.ndarray, list[str]]] = {}
    for name in present:
        if (lesion := lesion_of(marked, row, name, list(row))).any():
            outlines.setdefault(np.packbits(lesion).tobytes(), (lesion, []))[1].append(name)
    for lesion, names in outlines.values():
        lesion = ndimage.maximum_filter(lesion, 3) & is_inside  # resampling blurs its edge by a voxel
        around = scan.voxels.numpy()[ndimage.maximum_filter(lesion, 5) & ~is_barred]
        hu = int(np.median(around)) if around.size else 0
        control = _elsewhere(lesion, scan.voxels.numpy(), is_barred, hu, rng) if around.size else None
        yield "lesion", "lesion", names, names, None if control is None else lesion, hu
        yield "lesion", "control", names, [], control, hu


def _elsewhere(
    lesion: np.ndarray, voxels: np.ndarray, is_barred: np.ndarray, hu: int, rng: np.random.Generator
) -> np.ndarray | None:
    """The lesion's shape at a random free place whose mean is near `hu`, or else the nearest. None if none is free."""
    from scipy.signal import correlate  # slow to import

    shape = lesion[ndimage.find_objects(lesion.view(np.uint8))[0]]
    overlaps, sums = (correlate(one.astype(float), shape.astype(float), "valid", "fft") for one in (is_barred, voxels))
    gaps = np.where(overlaps < 0.5, np.abs(sums / shape.sum() - hu), np.inf)
    if np.isinf(gaps.min()):
        return None
    corner, control = rng.choice(np.argwhere(gaps <= max(gaps.min(), _ALIKE_HU))), np.zeros_like(lesion)
    control[tuple(map(slice, corner, corner + shape.shape))] = shape
    return control


def erasure_metrics(table: pd.DataFrame, sample: Sample, fewest: int = 5) -> Metrics:
    """Under `KIND.findings.NAME` and `KIND.macro`: the `hit_rate`, and for organs the `auroc_drop`.

    The hit rate is how often a scan with the finding scores lower without the target than without a control: 0.5 by
    chance. The drop is the AUROC without a control, less that without the target: 0 by chance.

    Args:
        table: From `erasure_table`.
        sample: The patients of its rows, and their resamples.
        fewest: A finding that fewer of the edited scans have is left out of `macro`.

    Returns:
        For each path, an array of the figure and then its value in each resample.

    Example:
        ```python
        def mean_hu(scans):
            return torch.stack([scan.voxels.float().mean()[None] for scan in scans])

        rows = studies["test"]
        table = erasure_table(mean_hu, rows, ["Emphysema"], VolumeCache(processor.feature_extractor))
        erasure_metrics(table, Sample.of(rows["patient"][:]))["organ", "findings", "Emphysema", "hit_rate"][0]
        ```
    """
    metrics: Metrics = {}
    for kind, of_kind in table.dropna(subset="after").groupby("kind"):
        counted = []
        for name, lines in of_kind.groupby("finding", sort=False):
            figures = _of_finding(lines, sample, kind == "organ")
            metrics |= under((kind, "findings", name), figures)
            if (lines["is_target"] & (lines["truth"] == 1)).sum() >= fewest:
                counted.append(figures)
        for key in counted[0] if counted else ():
            metrics[kind, "macro", *key] = mean_of_defined(figures[key] for figures in counted)
    return metrics


def _of_finding(lines: pd.DataFrame, sample: Sample, with_auroc: bool) -> Metrics:
    every_row = range(len(sample.patients))
    truth = lines.groupby("row")["truth"].first().reindex(every_row, fill_value=-1).to_numpy()
    target = lines[lines["is_target"]].set_index("row")["after"].reindex(every_row)
    controls = lines[~lines["is_target"]].pivot(index="row", columns="erased", values="after").reindex(every_row)
    beaten = controls.sub(target, axis=0).apply(hits).mean(axis=1).where(truth == 1)
    metrics = sample.means({("hit_rate",): beaten.to_numpy()})
    if not with_auroc:
        return metrics

    def ranking(scores: pd.Series, has_both: pd.Series) -> Ranking:
        return Ranking(np.where(has_both, truth, -1)[sample.rows], scores.to_numpy()[sample.rows])

    pairs = [(ranking(scores, scores.notna()), ranking(target, scores.notna())) for _, scores in controls.items()]

    def drop(weights: Floats) -> Metrics:
        return {("auroc_drop",): mean_of_defined(a.areas(weights)[0] - b.areas(weights)[0] for a, b in pairs)}

    return metrics | sample.metrics(drop)


def share_erasures(systems: Sequence[Predictions]) -> None:
    """A finding that cannot be erased on one model's grid is left out for all, so that their figures compare."""
    erased = [(system, system.erasures) for system in systems if system.erasures is not None]

    def cases(table: pd.DataFrame) -> pd.MultiIndex:
        return pd.MultiIndex.from_frame(table[["row", "kind", "finding"]])

    every, lost = {case for _, table in erased for case in cases(table)}, set()
    for _, table in erased:
        names = set(table["finding"])
        lost |= {case for case in every - set(cases(table.dropna(subset="after"))) if case[2] in names}
    for system, table in erased if lost else ():
        system.erasures = table[~cases(table).isin(lost)]
        system.notes.append(
            f"Erasure leaves out {len(lost):,} of {len(every):,} cases, which have no room for a control or lie "
            "outside a model's grid. Large lesions are the likeliest."
        )


def sided_sentences(report: str) -> dict[str, str]:
    """The sentences that name one side, with that side. "Right middle lobe" has no left, and does not count."""
    if not _SIDE_WORD.search(report.lower()):
        return {}
    sentences, found = list(chain(*split_sections(plain_text(report), Vocabulary.default()).described)), {}
    for sentence in sentences:
        named = set(_SIDE_WORD.findall(sentence.lower()))
        if named in ({"left"}, {"right"}) and not has_sided_anatomy(sentence) and swap_sides(sentence) not in sentences:
            found[sentence] = named.pop()
    return found


def side_table(logits: Callable[..., Any], scans: Any, cohort: Cohort, stages: Stages) -> pd.DataFrame | None:
    """The `row`, `side` and `hit` of each one-sided sentence: whether the scan prefers it to its mirror image.

    None unless both sides occur. `logits` is a `ZeroShotScorer`'s, and `scans` are the rows' embeddings.
    """
    of_report = {report: sided_sentences(report) for report in set(cohort.reports)}
    rows_of: dict[tuple[str, str], list[int]] = defaultdict(list)
    for row, report in zip(cohort.reported.tolist(), cohort.reports, strict=True):
        for sentence_and_side in of_report[report].items():
            rows_of[sentence_and_side].append(row)
    if len({side for _, side in rows_of}) < 2:
        return None
    cases = list(rows_of.items())

    def judge(index: int) -> list[tuple[int, str, float]]:
        (sentence, side), rows = cases[index]
        # With an empty label, each template is the sentence itself.
        margins = logits(scans[rows], [""], (sentence + "{}", swap_sides(sentence) + "{}"))[:, 0].numpy()
        return [(row, side, hit) for row, hit in zip(rows, hits(margins).tolist(), strict=True)]

    with stages("Swapping sides") as progress:
        judged = map_sharded(lambda share: list(map(judge, share)), len(cases), 16, progress)
    return pd.DataFrame(chain(*judged), columns=["row", "side", "hit"])


def side_metrics(table: pd.DataFrame, sample: Sample) -> Metrics:
    """Each side's accuracy, and their mean, which is 0.5 for a model that always prefers one word."""
    metrics: Metrics = {}
    for side, lines in table.groupby("side"):
        totals = lines.groupby("row")["hit"].agg(["sum", "count"]).reindex(range(len(sample.patients)), fill_value=0)
        means = sample.means({(name,): totals[name].to_numpy(float) for name in totals})
        metrics[side,] = ratio(means["sum",], means["count",])
    return {("accuracy",): (metrics["left",] + metrics["right",]) / 2} | metrics
