import json
import os
import shutil
import subprocess
import sys
import threading
import time

import datasets
import nibabel as nib
import numpy as np
import pandas as pd
import pytest
import torch
from filelock import FileLock
from hypothesis import given
from hypothesis import strategies as st

import ctvlp
from ctvlp.core.files import make_private, temporary_name
from ctvlp.data import VolumeCache
from ctvlp.inference import Embedder, load_model, load_processor
from ctvlp.inference.index import building as indexing
from ctvlp.inference.index.building import build_index
from ctvlp.inference.index.folder import IndexFolder
from ctvlp.inference.index.search import ScanIndex
from tests import tiny

pytestmark = pytest.mark.filterwarnings("ignore:.*phantoms:ctvlp.InputWarning")


def write_scan(path, seed):
    """Each has a look of its own, even to a random model."""
    blocks = np.random.default_rng(seed).choice([-1000, -1000, -800, 40, 60, 700], (3, 3, 2)).astype(np.int16)
    nib.save(nib.Nifti1Image(np.kron(blocks, np.ones((8, 8, 8), np.int16)), np.diag([10, 10, 10, 1])), path)
    return str(path)


@pytest.fixture
def scans(tmp_path):
    return [write_scan(tmp_path / f"{number}.nii", number) for number in range(7)]


@pytest.fixture
def embedder():
    return Embedder(tiny.model(backbone="vit"), tiny.processor())


@pytest.fixture
def out(tmp_path):
    return tmp_path / "index"


def table(paths, **columns):
    return pd.DataFrame({"volume": paths, **columns})


def stored(out):
    rows = pd.read_parquet(out / "scans.parquet")
    assert rows["id"].is_unique
    return dict(zip(rows["volume"], rows["embedding"], strict=True))


def assert_holds(out, embedder, paths):
    vectors = stored(out)
    assert sorted(vectors) == sorted(paths)
    expected = embedder.scans([embedder.processor.feature_extractor.resample(path) for path in paths]).numpy()
    assert np.abs(expected[0] - expected[1]).max() > 1e-3
    np.testing.assert_allclose([vectors[path] for path in paths], expected, atol=1e-5)


def counts(report):
    return report.added, report.updated, report.unchanged, report.removed, report.total


@pytest.mark.parametrize("workers", [1, 2])
def test_datasets_opens_it_and_the_cache_stays_empty(scans, embedder, out, tmp_path, monkeypatch, workers):
    monkeypatch.setenv("CTVLP_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(indexing, "SCANS_PER_ROUND", 3)
    assert counts(build_index(embedder, table([*scans, scans[0]]), out, workers=workers)) == (7, 0, 0, 0, 7)
    assert_holds(out, embedder, scans)
    rows = datasets.load_dataset(str(out), split="train", cache_dir=str(tmp_path / "datasets"))
    assert rows["volume"][:] == scans
    assert len(rows[0]["embedding"]) == 16
    assert not (tmp_path / "cache").exists()


def test_only_new_and_changed_scans_are_encoded(scans, embedder, out, monkeypatch):
    build_index(embedder, table(scans[:4]), out, workers=1)
    write_scan(scans[1], 99)
    read, original = [], VolumeCache.read
    monkeypatch.setattr(VolumeCache, "read", lambda cache, row: read.append(row["volume"]) or original(cache, row))
    assert counts(build_index(embedder, table(scans[1:]), out, workers=1)) == (3, 1, 2, 0, 7)
    assert read == [scans[1], *scans[4:]]
    assert_holds(out, embedder, scans)
    assert counts(build_index(embedder, table(scans[:3]), out, prune=True)) == (0, 0, 3, 4, 3)
    assert_holds(out, embedder, scans[:3])
    before = stored(out)[scans[0]]
    assert build_index(embedder, table(scans[:1], orientation=["LPI"]), out).updated == 1
    assert np.abs(stored(out)[scans[0]] - before).max() > 1e-4


def test_a_stopped_run_is_taken_up(scans, embedder, out, monkeypatch):
    monkeypatch.setattr(indexing, "SCANS_PER_ROUND", 2)
    build_index(embedder, table(scans[:1]), out, workers=1)
    original = VolumeCache.read

    def stop_at_the_last(cache, row):
        if row["volume"] == scans[-1]:
            raise KeyboardInterrupt
        return original(cache, row)

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(VolumeCache, "read", stop_at_the_last)
        build_index(embedder, table(scans), out, workers=1)
    with pytest.warns(ctvlp.InputWarning, match="unfinished run"):
        assert len(ScanIndex(out, embedder)) == 1
    first, second = IndexFolder(out).parts()
    second.write_bytes(second.read_bytes()[:100])
    (out / ".partial-0-scans.parquet").write_bytes(b"half")
    (make_private(out / temporary_name("scans.parquet"), is_folder=True) / "scans.parquet").write_bytes(b"half")
    merged_already = first.read_bytes()
    assert counts(build_index(embedder, table(scans), out, workers=1)) == (4, 0, 3, 0, 7)
    first.write_bytes(merged_already)  # as after a kill between the merge and the removal of its parts
    assert counts(build_index(embedder, table(scans), out, workers=1)) == (0, 0, 7, 0, 7)
    assert_holds(out, embedder, scans)
    assert {path.name for path in out.rglob("*")} - {".lock"} == {".pending", "index.json", "scans.parquet"}


def test_a_second_run_waits_for_the_first(scans, embedder, out):
    build_index(embedder, table(scans[:2]), out, workers=1)
    second = threading.Thread(target=build_index, args=(embedder, table(scans[1:]), out), kwargs={"workers": 1})
    with FileLock(out / ".lock"):
        second.start()
        time.sleep(1)
        assert second.is_alive()
        assert len(IndexFolder(out).stored()) == 2
    second.join()
    assert_holds(out, embedder, scans)


def test_bad_scans_are_listed_and_tried_again(scans, embedder, out, tmp_path):
    bad = [str(tmp_path / "missing.nii"), str(tmp_path / "text.nii")]
    (tmp_path / "text.nii").write_text("no scan")
    with pytest.raises(ctvlp.InputError, match="index is empty"):
        build_index(Embedder(tiny.model(), tiny.processor()), table(bad), out, workers=1)
    with pytest.warns(ctvlp.InputWarning, match=r"(?s)2 of the scans.*missing\.nii"):
        report = build_index(embedder, table([bad[0], *scans, bad[1]]), out, workers=1)
    assert counts(report) == (7, 0, 0, 0, 7)
    assert [one["volume"] for one in json.loads((out / "index.json").read_text())["failures"]] == bad
    assert_holds(out, embedder, scans)
    write_scan(bad[0], 50)
    os.rename(scans[0], tmp_path / "away.nii")  # noqa: PTH104
    with pytest.warns(ctvlp.InputWarning, match="1 of the scans"):
        assert counts(build_index(embedder, table([bad[0], *scans]), out, prune=True, workers=1)) == (1, 0, 6, 0, 8)


@pytest.mark.skipif(sys.platform != "linux", reason="other systems refuse such a name")
def test_a_name_that_is_not_utf8_costs_only_its_scan(scans, embedder, out, tmp_path):
    odd = write_scan(tmp_path / os.fsdecode(b"m\xfcller.nii"), 9)
    with pytest.warns(ctvlp.InputWarning, match="not UTF-8"):
        assert build_index(embedder, [], out, scans=[odd, scans[0]], workers=1).total == 1


def test_a_vector_that_is_not_finite_is_never_stored(scans, embedder, out):
    embedder.model.visual_projection.weight.data[0, 0] = torch.nan
    with pytest.raises(ctvlp.InputError, match="not finite"):
        build_index(embedder, table(scans), out, workers=1)


@pytest.mark.parametrize("what", ["weights", "window", "output_range", "text_pooling", "vision_config.input_mean"])
def test_another_model_is_refused(scans, embedder, out, what):
    build_index(embedder, table(scans[:2]), out, workers=1)
    other = Embedder(tiny.model(backbone="vit"), tiny.processor())
    assert len(ScanIndex(out, other)) == 2
    if what == "weights":
        other.model.text_projection.weight.data[0, 0] += 1e-3
    elif what == "text_pooling":
        other.model.config.text_pooling = "cls"
    elif what.startswith("vision"):
        other.model.config.vision_config.input_mean = 0.5
    else:
        setattr(other.processor.feature_extractor, what, (-200, 300))
    before = {path: path.read_bytes() for path in (out / "index.json", out / "scans.parquet")}
    for use in (lambda: ScanIndex(out, other), lambda: build_index(other, table(scans), out)):
        with pytest.raises(ctvlp.InputError, match=f"another model.*differ in {what}"):
            use()
    assert before == {path: path.read_bytes() for path in before}


def test_commands_find_the_model_wherever_it_goes(cli, trained, phantom_manifest, phantoms, tmp_path, monkeypatch):
    shutil.copytree(trained, tmp_path / "a" / "model")
    monkeypatch.chdir(tmp_path / "a")
    ran = cli("embed", "model", "--data", phantom_manifest, "--out", "index", "--split", "test", "--json")
    assert ran.json == {"added": 6, "updated": 0, "unchanged": 0, "removed": 0, "total": 6, "failures": []}
    monkeypatch.chdir(tmp_path)
    own, paths = Embedder(load_model(trained), load_processor(trained)), phantoms["test"]["volume"][:]
    scores = (own.rows(phantoms["test"]) @ own.texts(["emphysema"])[0]).tolist()
    hits = cli("search", "a/index", "--text", "emphysema", "--json").json
    assert {hit["volume"]: hit["score"] for hit in hits} == pytest.approx(
        dict(zip(paths, scores, strict=True)), abs=1e-5
    )
    assert [list(hit) for hit in hits] == [["volume", "score", "patient", "report"]] * 6
    (tmp_path / "a").rename(tmp_path / "b")
    (hit,) = cli("search", "b/index", "--scan", paths[2], "--top", 1, "--json").json
    assert (hit["volume"], hit["score"]) == (paths[2], pytest.approx(1))
    (tmp_path / "b" / "model").rename(tmp_path / "moved")
    lost = cli("search", "b/index", "--text", "emphysema")
    assert lost.code == 2
    assert "--model" in lost.stderr
    assert "Score" in cli("search", "b/index", "--text", "emphysema", "--model", "moved").stdout
    assert (
        "Unchanged" in cli("embed", "moved", "--data", phantom_manifest, "--out", "b/index", "--split", "test").stdout
    )
    assert cli("search", "b/index", "--text", "emphysema", "--json").json == hits
    own.model.visual_projection.weight.data += 0.01
    own.model.save_pretrained(tmp_path / "moved")
    assert "another model" in cli("search", "b/index", "--text", "emphysema").stderr


def test_bad_input(cli, scans, embedder, out, tmp_path):
    build_index(embedder, table(scans), out, workers=1)

    def refused(*args):
        ran = cli(*args)
        assert (ran.code, ran.stdout) == (2, "")
        return ran.stderr

    assert "one query" in refused("search", out)
    assert "one query" in refused("search", out, "--text", "a", "--scan", scans[0])
    assert "in words" in refused("search", out, "--text", " ")
    assert "1 or more" in refused("search", out, "--text", "a", "--top", 0)
    assert "never been saved" in refused("search", out, "--text", "a")
    assert "not an index" in refused("search", tmp_path, "--text", "a")
    for taken in (tmp_path, scans[0]):
        with pytest.raises(ctvlp.InputError, match="not an index"):
            build_index(embedder, table(scans), taken)
    content = bytearray((out / "scans.parquet").read_bytes())
    content[content.index(stored(out)[scans[3]].tobytes())] ^= 1
    (out / "scans.parquet").write_bytes(content)
    assert "scans.parquet: cannot be read" in refused("search", out, "--text", "a")
    for record, cause in (('{"format_version": 4}', "Upgrade"), ("[]", "not the record"), ("{", "cannot be read")):
        (out / "index.json").write_text(record)
        assert cause in refused("search", out, "--text", "a")


def test_a_large_index_is_mapped_from_a_copy_that_is_sound_and_current(tmp_path, monkeypatch):
    def assert_loads(rows, is_mapped):
        with monkeypatch.context() as patch:
            if is_mapped:
                patch.delattr("pyarrow.parquet.ParquetFile")
            index = ScanIndex(tmp_path)
        assert index.scans["volume"].tolist() == names[rows]
        np.testing.assert_array_equal(index.vectors, vectors[rows])

    monkeypatch.setattr("ctvlp.inference.index.folder.FEWEST_MAPPED", 8)
    monkeypatch.setattr("ctvlp.inference.index.folder.ROWS_PER_GROUP", 8)
    folder, names, vectors = IndexFolder(tmp_path), list("abcdefghijk"), np.random.default_rng(0).random((11, 3), "f4")
    folder.write_record({"weights": ""}, [], 3)
    folder.add({"volume": names, "id": names}, vectors)
    folder.merge()
    folder.merge({"a"})
    assert_loads(slice(1, None), is_mapped=True)
    (copy,) = folder.mapped.iterdir()
    assert not copy.stat().st_mode & 0o077
    for damaged in (copy.read_bytes().replace(vectors[5].tobytes(), vectors[6].tobytes()), b"\0" * 4, b""):
        copy.write_bytes(damaged)
        assert_loads(slice(1, None), is_mapped=False)
    folder.merge()
    assert_loads(slice(1, None), is_mapped=True)
    pd.read_parquet(folder.table_path)[1:].to_parquet(folder.table_path)  # as an earlier release would leave it
    assert_loads(slice(2, None), is_mapped=False)
    folder.merge(set("cdefg"))
    assert not folder.mapped.exists()


def test_the_series_of_one_folder_are_two_scans(real_data, embedder, out):
    import pydicom

    folder = real_data / "scans" / "chest_two_series"
    files = [path for path in folder.rglob("*") if path.is_file()]
    series = sorted({pydicom.dcmread(path, stop_before_pixels=True).SeriesInstanceUID for path in files})
    assert build_index(embedder, table([str(folder)] * 2, series=series), out, workers=1).total == 2
    assert sorted(hit["series"] for hit in ScanIndex(out, embedder).search("lung")) == series


@pytest.fixture(scope="module")
def tied(tmp_path_factory):
    folder = IndexFolder(tmp_path_factory.mktemp("tied"))
    folder.write_record({"weights": ""}, [], 3)
    names = [str(number) for number in range(50)]
    vectors = np.random.default_rng(0).integers(-2, 3, (50, 3)).astype(np.float32) / 4
    folder.add({"volume": names, "series": [""] * 50, "id": names, "state": names}, vectors)
    folder.merge()
    return ScanIndex(folder.path), vectors


@given(st.lists(st.integers(-2, 2), min_size=3, max_size=3), st.integers(1, 60))
def test_search_is_exact_and_ties_keep_their_order(tied, query, top):
    index, vectors = tied
    query = np.array(query) / 4
    expected = sorted(range(50), key=lambda row: -(vectors[row] @ query))[:top]
    assert [int(hit["volume"]) for hit in index.nearest(query, top)] == expected


def test_two_processes_drop_and_double_nothing(scans, embedder, out, tmp_path, request):
    table([*scans[:3], str(tmp_path / "missing.nii"), *scans[3:], scans[0]]).to_csv(tmp_path / "archive.csv")
    build_index(embedder, table(scans[:1]), out)
    command = [sys.executable, "-m", "tests.inference.test_index", str(tmp_path)]
    loopback = os.environ | {"GLOO_SOCKET_IFNAME": "lo" if sys.platform == "linux" else "lo0"}
    processes = [subprocess.Popen([*command, str(rank)], cwd=request.config.rootpath, env=loopback) for rank in (0, 1)]
    try:
        assert [process.wait(600) for process in processes] == [0, 0]
    finally:
        for process in processes:
            process.kill()
    assert_holds(out, embedder, scans)
    shares = [(tmp_path / f"read-{rank}").read_text().split() for rank in (0, 1)]
    assert all(shares)
    assert sorted(shares[0] + shares[1]) == sorted([*scans[1:], str(tmp_path / "missing.nii")])


def run_one_process(folder, rank):
    torch.set_num_threads(1)
    torch.distributed.init_process_group("gloo", f"file://{folder}/rendezvous", rank=rank, world_size=2)
    indexing.SCANS_PER_ROUND, original = 3, VolumeCache.read
    with open(f"{folder}/read-{rank}", "w") as log:  # noqa: PTH123
        VolumeCache.read = lambda cache, row: print(row["volume"], file=log) or original(cache, row)
        place = f"{folder}/archive.csv", f"{folder}/index"
        report = build_index(Embedder(tiny.model(backbone="vit"), tiny.processor()), *place, workers=1)
    assert (counts(report), len(report.failures)) == ((6, 0, 1, 0, 7), 1)
    with pytest.raises(ctvlp.InputError, match="another model"):  # on both, or one would wait for ever
        build_index(Embedder(tiny.model(), tiny.processor()), *place)
    torch.distributed.destroy_process_group()


if __name__ == "__main__":
    run_one_process(sys.argv[1], int(sys.argv[2]))
