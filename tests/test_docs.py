"""The manual's links lead somewhere, and its Python runs."""

import re
import shlex
import shutil
from pathlib import Path

import pandas as pd
import pytest
import typer

import ctvlp
from ctvlp_cli.main import app
from tests import tiny
from tests.volumes.dicom_builders import write_series

ROOT = Path(__file__).parents[1]
MANUAL = [ROOT / "README.md", *sorted(ROOT.glob("docs/**/*.md"))]
PAGES = [*MANUAL, *sorted(ROOT.glob("model_cards/*.md"))]


def anchors(page):
    headings = re.findall(r"^#+ (.*)", page.read_text(), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(ROOT)))
def test_links(page):
    for path, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / path if path else page
        assert target.exists(), path
        assert not anchor or anchor in anchors(target), anchor


def commands_in(page):
    """The arguments of each `ctvlp` command in a page's code blocks."""
    blocks = "".join(re.findall(r"^```\w*\n(.*?)^```", page.read_text(), re.DOTALL | re.MULTILINE)).replace("\\\n", " ")
    lines = re.findall(r"^(?:ctvlp |(?=train ))([^&|>\n]*)", blocks, re.MULTILINE)
    return [shlex.split(line, comments=True) for line in lines if line.count('"') % 2 == 0]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(ROOT)))
def test_commands_and_their_options_exist(page):
    commands = typer.main.get_command(app).commands
    for name, *arguments in commands_in(page):
        known = {"--help", *(flag for option in commands[name].params for flag in option.opts + option.secondary_opts)}
        assert set(re.findall(r"(?<![\w-])--[a-z-]+", " ".join(arguments))) <= known, name


def test_the_reference_names_every_command_and_public_name():
    reference = (ROOT / "docs" / "reference.md").read_text()
    names = [*(f"`ctvlp {name}" for name in typer.main.get_command(app).commands), *(f"`{n}`" for n in ctvlp.__all__)]
    assert [name for name in names if name not in reference] == []


def test_the_guide_to_your_own_data_runs(cli, phantoms, text_encoder, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    rows = [row for split in phantoms.values() for row in split]
    pd.DataFrame(rows)[["volume", "report", "patient"]].to_csv("hospital.csv", index=False)
    shutil.copy(rows[0]["volume"], "new-scan.nii.gz")
    for name, *arguments in commands_in(ROOT / "docs" / "tutorials" / "adapt.md")[1:]:  # the first imports DICOM
        ran = cli(name, *arguments, *(tiny.assignments(text_encoder) if name == "train" else ()))
        assert ran.code == 0, ran.stderr
    assert name == "search"
    assert "phantom-" in ran.stdout


WITH_THEIR_HEADS = ("classification.md", "report-generation.md", "segmentation.md")
"""Pages whose Python runs in tests/heads. The cards' runs in tests/hub."""


@pytest.mark.filterwarnings("ignore::ctvlp.InputWarning")
@pytest.mark.parametrize(
    "page",
    [page for page in MANUAL if "```python" in page.read_text() and page.name not in WITH_THEIR_HEADS],
    ids=lambda page: page.name,
)
def test_snippets(page, trained, phantom_manifest, phantoms, text_encoder, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    shutil.copytree(phantom_manifest.parent, "ctvlp-demo")
    shutil.copytree(trained, "ctvlp-demo/model")
    shutil.copytree(text_encoder, "sentence-transformers/all-MiniLM-L6-v2")
    for part in (tiny.model("spectrum"), tiny.processor("spectrum")):
        part.save_pretrained("runs/spectrum")
    shutil.copy(phantoms["test"][0]["volume"], "scan.nii.gz")
    shutil.copy(phantoms["test"][0]["organ_mask"], "organs.nii.gz")
    Path("manifest.csv").write_text("volume,patient,split\nscan.nii.gz,007,train\n")
    write_series(Path("study"), SeriesNumber=3)
    scope = {}
    for snippet in re.findall(r"```python\n(.*?)```", page.read_text(), re.DOTALL):
        exec(snippet, scope)
