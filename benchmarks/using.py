"""Using a model at scale, in CPU time.

python -m benchmarks.using CASE ...
"""

import os
import secrets
import subprocess
import sys
import tempfile
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from itertools import product
from pathlib import Path

import numpy as np
import pandas as pd
import psutil
import requests
from playwright.sync_api import sync_playwright
from sklearn.metrics import average_precision_score, roc_auc_score
from sklearn.neighbors import NearestNeighbors
from transformers import pipeline

from benchmarks.timing import in_turns, peak_gb, run_case, timed
from ctvlp.core.progress import unwatched
from ctvlp.evaluation.cohort import Cohort, load_cohort
from ctvlp.evaluation.generation import ReportJudge
from ctvlp.evaluation.metrics.bootstrap import Sample
from ctvlp.evaluation.metrics.classification import Scored
from ctvlp.evaluation.options import Options
from ctvlp.evaluation.predictions import Predictions
from ctvlp.evaluation.run import measure_and_write
from ctvlp.inference import load_config, load_model
from ctvlp.inference.drafts import checked_draft, templated_draft
from ctvlp.inference.explain.explaining import write_explanations
from ctvlp.inference.explain.heat_maps import Explainer
from ctvlp.inference.index.folder import IndexFolder
from ctvlp.inference.index.search import ScanIndex
from ctvlp.reports import CT_RATE_FINDINGS
from ctvlp.training import load_recipe
from ctvlp.training.assembly import build_processor
from ctvlp.viewer.viewing import Viewer
from tests.viewer.browsing import CHROMIUM, FLAGS, in_planes, serving, settle

SCROLL = """
const slider = document.getElementById("Axial"), row = new Uint8Array(4 * nv.canvas.width), seen = new Set();
for (let step = 1; step <= COUNT; step++) {
    slider.value = Math.round((step * slider.max) / (COUNT + 1));
    slider.dispatchEvent(new Event("input"));
    nv.gl.readPixels(0, nv.canvas.height >> 1, nv.canvas.width, 1, nv.gl.RGBA, nv.gl.UNSIGNED_BYTE, row);
    await new Promise(requestAnimationFrame);
    seen.add(row.join());
}
return [...seen];
"""


def unit_vectors(vectors: np.ndarray) -> np.ndarray:
    return vectors / np.linalg.norm(vectors, axis=1, keepdims=True)


def search(scans: int = 1_000_000, width: int = 768) -> None:
    """Loading and searching an index of random vectors, beside scikit-learn. Its files are in the system's cache."""
    rng, names = np.random.default_rng(0), [f"/archive/{number}.nii.gz" for number in range(scans)]
    with tempfile.TemporaryDirectory() as path:
        folder = IndexFolder(path)
        folder.write_record({"weights": "none"}, [], width)
        for part in (names[start : start + 16384] for start in range(0, scans, 16384)):
            folder.add({"volume": part, "id": part}, unit_vectors(rng.random((len(part), width), np.float32) - 0.5))
        folder.merge()
        index, loading = timed(ScanIndex, path)
        query, peer = index.vectors[scans // 2], NearestNeighbors(n_neighbors=10, algorithm="brute").fit(index.vectors)
        assert [hit["volume"] for hit in index.nearest(query)] == [names[row] for row in peer.kneighbors([query])[1][0]]
        ours, theirs = in_turns(partial(index.nearest, query), partial(peer.kneighbors, query[None]))
    print(f"Loading: {loading:.2f} s. A query: {ours:.2f} s, {ours / theirs:.2f} of scikit-learn's time")


def explain(scan: str, recipe: str = "t3d", preset: str = "paper", steps: int = 1) -> None:
    """`ctvlp explain` with random weights, beside scoring the same scan."""
    chosen, label = load_recipe(recipe, preset), "Lung nodule"
    model = chosen.classes.model(chosen.classes.config(**chosen.model, allow_random_frozen_tower=True))
    processor = build_processor(chosen, [], needs_text=False)
    _, seconds = timed(pipeline("ct-zero-shot", model, processor=processor), scan, [label])
    print(f"Scoring: {seconds:.1f} s and {peak_gb():.2f} GB", flush=True)
    with tempfile.TemporaryDirectory() as folder:
        _, seconds = timed(write_explanations, Explainer(model, processor, steps), scan, label, folder)
    print(f"A heat map: {seconds:.1f} s and {peak_gb():.2f} GB")


def draft(labels: Sequence[int] = (125, 500, 2000)) -> None:
    """Checking a draft that has a sentence for each of so many labels: CT-RATE's, and then made-up ones."""
    syllables = ["ba", "ce", "di", "fo", "gu", "ka", "le", "mi", "no", "pu", "ra", "te", "vi", "zo"]
    names = [*CT_RATE_FINDINGS, *(f"{''.join(word)}tic lesion" for word in product(syllables, repeat=3))]
    checked_draft("No emphysema.", [{"label": names[-1], "score": 0, "present": False}])  # loads the vocabularies
    for count in labels:
        scores = [{"label": name, "score": at % 2, "present": bool(at % 2)} for at, name in enumerate(names[:count])]
        _, seconds = timed(checked_draft, templated_draft(scores)["generated_text"], scores)
        print(f"{count} labels: {seconds:.2f} s, {1000 * seconds / count:.2f} ms each", flush=True)


def viewer(model: str, scan: str, slices: int = 30) -> None:
    """The CPU time of all of Chromium's processes, which draw three planes in a 1400 × 800 window without a GPU."""

    def browser_cpu() -> float:
        return sum(sum(child.cpu_times()[:2]) for child in psutil.Process().children(recursive=True))

    def scroll(count: int, action: Callable[[], object] = list) -> tuple[list[str], float]:
        return timed(lambda: (action(), in_planes(page, SCROLL.replace("COUNT", str(count))))[1], clock=browser_cpu)

    with serving(Viewer(load_model(model), [{"volume": scan}])) as address, sync_playwright() as driver:
        page = driver.chromium.launch(executable_path=CHROMIUM, args=FLAGS).new_page()
        page.set_viewport_size({"width": 1400, "height": 800})
        page.set_default_timeout(600_000)
        lung, opening = scroll(1, lambda: (page.goto(address), settle(page)))
        rows, scrolling = scroll(slices)
        bone, window = scroll(1, partial(page.click, "#windows button:has-text('Bone')"))
    assert len(rows) == slices and bone != lung
    print(
        f"Opening: {opening:.1f} s. Another slice: {1000 * scrolling / slices:.0f} ms. Another window: {window:.2f} s"
    )


def serve(model: str, scan: Path, clients: int = 8, uploads: int = 200) -> None:
    """`ctvlp serve` under load, in five rounds: lost requests, memory, and its time beside a warm pipeline's."""
    token, content = secrets.token_hex(), scan.read_bytes()
    command = [sys.executable, "-m", "ctvlp_cli", "serve", model, "--port", "0"]
    environment = os.environ | {"CTVLP_TOKEN": token}
    server = psutil.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL, env=environment, text=True)

    def is_answered(_: int) -> bool:
        with requests.Session() as session:
            session.trust_env, session.headers["Authorization"] = False, f"Bearer {token}"
            answer = session.post(f"{address}/classify", files={"scan": (scan.name, content)})
        return answer.ok and all(abs(answer.json()[0][one["label"]] - one["score"]) < 1e-6 for one in expected)

    try:
        classify = partial(pipeline(load_config(model).pipeline, model), scan)
        expected, address, answers, memory, direct = classify(), server.stdout.readline().strip(), [], [], []
        with ThreadPoolExecutor(clients) as pool:
            list(pool.map(is_answered, range(clients)))  # to warm up
            before = sum(server.cpu_times()[:2])
            for _ in range(5):
                answers += pool.map(is_answered, range(uploads // 5))
                memory.append(server.memory_info().rss // 2**20)
                direct += in_turns(classify, repeats=5)
        served = (sum(server.cpu_times()[:2]) - before) / len(answers)
    finally:
        server.terminate()
        server.wait()
    print(f"{sum(answers)} of {len(answers)} got the pipeline's scores, in {served / np.mean(direct):.2f} of its time")
    print("MB after each round:", *memory)


def write_manifest(path: Path, studies: int, rng: np.random.Generator) -> None:
    """One scan and one report of CT-RATE's length for each study, and six studies for every five patients."""
    numbers, truth = np.arange(studies), rng.random((studies, 18)) < np.linspace(0.07, 0.45, 18)
    table = pd.DataFrame(truth.astype(int), columns=CT_RATE_FINDINGS)
    reports = [f"Study {number}. " + "No pleural effusion was detected. " * 45 for number in numbers]
    names = {"volume": [f"{number}.nii.gz" for number in numbers], "patient": numbers * 5 // 6, "study": numbers}
    table.assign(**names, report=reports, split="test").to_csv(path, index=False)


def made_up_system(cohort: Cohort, width: int, rng: np.random.Generator) -> Predictions:
    truth, directions = cohort.truth(CT_RATE_FINDINGS), rng.standard_normal((18, width), np.float32)

    def vectors() -> np.ndarray:
        return unit_vectors(0.05 * (truth @ directions) + rng.standard_normal((len(truth), width), np.float32))

    system = Predictions("made-up", "zero-shot", volumes=vectors(), texts=vectors())
    logits = pd.DataFrame(system.volumes @ directions.T, columns=CT_RATE_FINDINGS)
    system.add_findings("zero_shot", cohort, logits, are_logits=True)
    return system


def with_sklearn(scored: Scored, sample: Sample) -> None:
    """AUROC and average precision on one resample."""
    rows = np.repeat(sample.rows, sample.counts[sample.patients, 0])
    for truth, scores in zip(scored.truth[rows].T, scored.scores[rows].T, strict=True):
        roc_auc_score(truth, scores)
        average_precision_score(truth, scores)


def evaluation(studies: int = 30_000, resamples: int = 1000, width: int = 768) -> None:
    """All that `ctvlp evaluate` does after encoding, on made-up vectors and scores."""
    rng, options = np.random.default_rng(0), Options(resamples=resamples)
    with tempfile.TemporaryDirectory() as folder:
        write_manifest(Path(folder, "manifest.csv"), studies, rng)
        rows = load_cohort([Path(folder, "manifest.csv")], options)
        model, judge = made_up_system(rows, width, rng), ReportJudge(rows, unwatched)
        _, seconds = timed(measure_and_write, [model], rows, Path(folder, "out"), judge, unwatched)
    print(f"{seconds:.0f} s and {peak_gb():.2f} GB")
    scored, sample = model.scored["zero_shot"], Sample.of(rows.table["patient"], resamples)
    ours, one_resample = in_turns(partial(scored.metrics, sample), partial(with_sklearn, scored, sample))
    print(f"The bootstrap is {one_resample * resamples / ours:.0f} times as fast as scikit-learn's")


if __name__ == "__main__":
    run_case(__doc__, search, explain, draft, viewer, serve, evaluation)
