import csv
import json
import os
import re
import shutil
import subprocess

import numpy as np
import pytest
import torch
from sklearn.metrics import average_precision_score, roc_auc_score

from ctvlp.data import read_manifest
from ctvlp.evaluation import evaluate
from ctvlp.evaluation.metrics.classification import Scored
from ctvlp.evaluation.predictions import Predictions
from ctvlp.evaluation.report.charts import curves
from ctvlp.evaluation.report.page import TILE, _errors
from ctvlp.evaluation.report.tables import Table, as_latex, as_markdown
from ctvlp.volumes import Resampled
from ctvlp.volumes.views import central_views
from tests.evaluation.builders import predictions, saved

pytestmark = pytest.mark.filterwarnings("ignore::ctvlp.InputWarning")

MARKUP = '"><script>document.title="ran"</script>'
FORMULA = "=1+1"
INSPECTOR = """<!doctype html><body><script>
function inspect(frame) {
  const page = frame.contentDocument, root = page.documentElement;
  document.body.textContent = JSON.stringify({
    title: page.title,
    scripts: page.scripts.length,
    images: [...page.images].map(image => image.naturalWidth),
    charts: [...page.querySelectorAll("svg")].map(chart => chart.getBoundingClientRect().width),
    fetched: frame.contentWindow.performance.getEntriesByType("resource").length,
    overflow: root.scrollWidth - root.clientWidth,
    headings: [...page.querySelectorAll("h2")].map(heading => heading.textContent),
    quoted: page.querySelector(".pair .text").textContent.includes("\\u003cscript\\u003e"),
  });
}
</script><iframe src="out/report.html" width="380" onload="inspect(this)"></iframe>"""


@pytest.fixture(scope="module")
def written(trained, phantom_manifest, tmp_path_factory):
    """An evaluation with markup or a formula in every place that a user's text can reach."""
    folder, rows = tmp_path_factory.mktemp("report"), read_manifest(phantom_manifest)
    rows = rows.assign(report=MARKUP + rows["report"], patient=FORMULA + MARKUP + rows["patient"], site=MARKUP)
    rows[FORMULA + MARKUP] = np.arange(30) % 2
    theirs = predictions(rows, [FORMULA + MARKUP], skill=0).assign(generated_report=FORMULA + MARKUP, model=MARKUP)
    options = {"predictions": [saved(theirs, folder / "theirs.csv")], "by": ["site"], "resamples": 20}
    evaluate([trained], [saved(rows, folder / "m.csv")], folder / "out", split="all", erase=2, **options)
    return folder / "out"


def test_text_stays_text(written):
    for name in ("report.html", "tables.md", "tables.tex"):
        assert "<script" not in (written / name).read_text()
        assert "document.title" in (written / name).read_text()
    assert not re.search(r"https?:|url\(", (written / "report.html").read_text())
    with (written / "predictions.csv").open(newline="") as file:
        cells = [cell for row in csv.reader(file) for cell in row if FORMULA in cell]
    assert len(cells) == 1 + 60 + 30
    assert all(cell.startswith("'") for cell in cells)


def test_in_a_browser_it_draws_everything_fetches_nothing_and_fits_a_phone(written, tmp_path):
    browser = next(filter(None, map(shutil.which, ("chromium", "chromium-browser", "google-chrome"))), None)
    if browser is None:
        pytest.skip("chromium is not on the PATH")
    (written.parent / "inspector.html").write_text(INSPECTOR)
    flags = "headless disable-gpu disable-quic no-first-run disable-background-networking disable-component-update"
    flags += " disable-sync allow-file-access-from-files dump-dom"
    flags += " no-sandbox" if hasattr(os, "geteuid") and os.geteuid() == 0 else ""
    command = [browser, *(f"--{flag}" for flag in flags.split()), f"--user-data-dir={tmp_path}"]
    page = (written.parent / "inspector.html").as_uri()
    dom = subprocess.run([*command, page], capture_output=True, text=True, check=True, timeout=180).stdout
    seen = json.loads(re.search(r"<body>(.*)</body>", dom, re.DOTALL)[1])
    assert (seen["title"], seen["scripts"], seen["fetched"], seen["quoted"]) == ("ctvlp evaluation", 0, 0, True)
    assert seen["headings"] == ["Results", "Curves", "Embeddings", "Worst errors", "Generated reports", "All tables"]
    assert len(seen["images"]) > 2 and min(seen["images"]) > 0
    assert len(seen["charts"]) == 3 * 9 + 2 and min(seen["charts"]) > 100
    assert seen["overflow"] == 0


def test_markdown_and_latex():
    table = Table("50% & more", ["a_b", "c"], [["[x](y) | *z*", "0.5 [0.4, 0.6]"]], model="m")
    assert as_markdown([table], ["note"]).splitlines()[-3:] == [
        r"| a\_b | c |",
        "|:--|--:|",
        r"| [x]\(y) \| \*z\* | 0.5 [0.4, 0.6] |",
    ]
    latex = as_latex([table], ["two\nlines"])
    assert r"\caption{m: 50\% \& more.}" in latex
    assert r"{[}x{]}(y) \textbar{} {*}z{*} & 0.5 {[}0.4, 0.6{]} \\" in latex
    assert "% two lines\n" in latex


def test_the_curves_enclose_the_areas_and_the_worst_errors_come_first():
    truth, scores = np.array([0, 1, 0, 1, 1, 0, -1, 0]), np.array([0.1, 0.2, 0.9, 0.8, 0.4, 0.4, 0.99, 0.6])
    system = Predictions("m", "predictions", scored={"classification": Scored(["a"], truth[:, None], scores[:, None])})
    roc, precision, calibration = (np.array(own[0].series[0].points).T for own in curves([system], True).values())
    known = truth[truth >= 0], scores[truth >= 0]
    assert np.trapezoid(roc[1], roc[0]) == pytest.approx(roc_auc_score(*known))
    assert np.trapezoid(precision[1], precision[0]) == pytest.approx(average_precision_score(*known))
    assert calibration.ravel() == pytest.approx([known[1].mean(), known[0].mean()])
    kinds = [(1, "Missed: a"), (2, "False alarm: a"), (4, "Missed: a"), (7, "False alarm: a")]
    assert [error[:2] for error in _errors(system)] == kinds


def test_slices_are_in_radiological_orientation():
    voxels = torch.full((8, 8, 8), -1000, dtype=torch.int16)
    voxels[4:, :5, :5] = 1000  # towards the head, the front and the patient's right
    scan = Resampled(voxels, np.diag([-1.0, -1, 1, 1]), (1, 1, 1), (8, 8, 8))
    for tile in np.split(np.asarray(central_views(scan, (-1000, 1000), TILE).convert("L")), 3, axis=1):
        near, far = TILE // 8, TILE - TILE // 8
        assert [tile[near, near], tile[near, far], tile[far, near]] == [255, 0, 0]
