"""What the cache keeps through a move or an upgrade, and what `ctvlp cache` shows and removes."""

import hashlib
import json
import os
import shutil
from pathlib import Path

import numpy as np
import pytest
import SimpleITK as sitk

from ctvlp.data import VolumeCache, fill_cache
from ctvlp.data.cache import entries
from ctvlp.data.cache.entries import write_entry
from ctvlp.data.cache.stamps import source_of
from ctvlp.data.cache.store import packed_scan
from ctvlp.errors import InputWarning, VolumeError
from ctvlp.volumes import CTVolumeProcessor
from tests.data.builders import hounsfield, processor, save, scan
from tests.data.test_cache import cache, decoded, files, is_true, rows_of  # noqa: F401
from tests.volumes.dicom_builders import body, image, write_series
from tests.volumes.dicom_builders import save as save_dicom

# ruff: noqa: F811


def test_a_chmod_a_copy_or_a_move_costs_no_decode(tmp_path, cache, decoded):
    def rows(folder):
        mask = str(tmp_path / folder / "mask.nii")
        return [
            {"volume": str(tmp_path / folder / "a.nii.gz"), "organ_mask": mask, "organ_labels": '{"lung": [1]}'},
            {"volume": str(tmp_path / folder / "dicom")},
        ]

    scan(tmp_path / "first/a.nii.gz")
    save(tmp_path / "first/mask.nii", (hounsfield(1) > 0).astype(np.uint8))
    write_series(tmp_path / "first/dicom")
    fill_cache(rows("first"), cache, organs=["lung"], workers=1)
    expected, masks = [cache.load(row).voxels for row in rows("first")], cache.load_organs(rows("first")[0], ["lung"])

    def assert_served(folder, entries):
        assert not fill_cache(rows(folder), cache, organs=["lung"], workers=1).failures
        assert all(cache.load(row).voxels.equal(voxels) for row, voxels in zip(rows(folder), expected, strict=True))
        assert np.array_equal(cache.load_organs(rows(folder)[0], ["lung"]), masks)
        assert (len(decoded), len(files(cache))) == (2, entries)

    (tmp_path / "first/a.nii.gz").chmod(0o400)
    assert_served("first", 3)
    (tmp_path / "first").rename(tmp_path / "moved")
    assert_served("moved", 3)
    shutil.copytree(tmp_path / "moved", tmp_path / "copy")
    assert_served("copy", 6)


def test_scans_that_swap_places_keep_their_own_voxels(tmp_path, cache):
    rows = rows_of(tmp_path, 2)
    for _ in range(3):
        assert all(is_true(cache, row) for row in rows)
        first, second = (Path(row["volume"]) for row in rows)
        first.rename(spare := tmp_path / "spare"), second.rename(first), spare.rename(second)


def test_a_scan_that_changes_while_it_is_decoded_is_not_filed_under_either_content(tmp_path, cache, monkeypatch):
    row, resample = {"volume": scan(tmp_path / "a.nii", 0)}, CTVolumeProcessor.read
    with monkeypatch.context() as patch:
        patch.setattr(CTVolumeProcessor, "read", lambda self, _: resample(self, scan(row["volume"], 1)))
        cache.load(row)
    assert is_true(cache, {"volume": scan(tmp_path / "b.nii", 0)})


def test_a_moved_scans_warning_names_its_new_place(tmp_path, cache, decoded):
    path = scan(tmp_path / "odd.nii", spacing=(1, 1, 150))
    for name in ("here", "there"):
        path = path.rename(tmp_path / f"{name}.nii")
        with pytest.warns(InputWarning, match=rf"{name}\.nii: .*not plausible"):
            fill_cache([{"volume": path}], cache, keep_doubtful=True)
    assert len(decoded) == 1


def as_released(cache, path, resampled):
    """Store an entry as 0.1.0 did."""
    name, state = source_of({"volume": path}, "volume")
    key = [1, "0.1.0", [name, None, cache.volume_processor.grid_settings()]]
    digest = hashlib.sha256(json.dumps(key, sort_keys=True).encode()).hexdigest()[:32]
    header, voxels = packed_scan(resampled)
    header = {key: header[key] for key in ("shape", "affine", "spacing", "extent")}
    write_entry(cache.staging / digest[:2] / f"{digest[2:]}.scan", {"state": state, **header}, voxels, cache.staging)


def test_released_entries_are_kept_until_a_reader_changes(tmp_path, cache, decoded, monkeypatch):
    sitk.WriteImage(sitk.GetImageFromArray(hounsfield(0)), tmp_path / "a.nrrd")
    write_series(tmp_path / "dicom")
    rows = [{"volume": path} for path in (scan(tmp_path / "a.nii"), tmp_path / "a.nrrd", tmp_path / "dicom")]
    for row in rows:
        as_released(cache, row["volume"], processor().resample(row["volume"]))
    decoded.clear()
    assert (fill_cache(rows, cache, workers=1).reused, len(decoded)) == (3, 0)
    monkeypatch.setattr(entries, "OTHER_READER_VERSION", entries.OTHER_READER_VERSION + 1)
    assert (fill_cache(rows, cache, workers=1).reused, len(decoded), len(files(cache))) == (1, 2, 3)


@pytest.mark.filterwarnings("ignore::ctvlp.errors.InputWarning")
@pytest.mark.parametrize("shift", [0, 1])
def test_a_released_entry_of_mixed_phases_is_not_trusted(tmp_path, cache, shift):
    for phase, k in np.ndindex(2, 6):
        slice_ = image(body(seed=phase)[k], (0, 0, 2 * k + shift * phase), InstanceNumber=k, KVP=80 + 60 * phase)
        save_dicom(slice_, tmp_path / f"ct/{phase}{k}")
    mixed = processor().resample(tmp_path / "ct")
    mixed.voxels[::2] = 0
    as_released(cache, tmp_path / "ct", mixed)
    assert is_true(cache, {"volume": tmp_path / "ct"})


def test_a_released_entry_that_was_mirrored_is_not_trusted(tmp_path, cache):
    volume = sitk.GetImageFromArray(hounsfield(0))
    sitk.WriteImage(volume, tmp_path / "a.nrrd")
    volume.SetDirection((-1, 0, 0, 0, -1, 0, 0, 0, 1))
    as_released(cache, tmp_path / "a.nrrd", processor().resample(volume))
    assert is_true(cache, {"volume": tmp_path / "a.nrrd"})


def test_a_scan_that_crashed_its_reader_is_refused_on_loading_until_it_is_tried_again(tmp_path, cache, monkeypatch):
    (row,) = rows_of(tmp_path, 1)
    with monkeypatch.context() as patch:
        patch.setattr(CTVolumeProcessor, "read", lambda *_: 1 / 0)
        assert fill_cache([row], cache).failures
        with pytest.raises(VolumeError, match=r"ZeroDivisionError.*tries it again"):  # which a collator can skip
            cache.load(row)
    assert fill_cache([row], cache).written == 1
    assert is_true(VolumeCache(processor(6), cache.directory), row)


def test_info_and_prune(tmp_path, cache, cli, monkeypatch, decoded):
    monkeypatch.setenv("CTVLP_CACHE", str(cache.directory))
    assert cli("cache", "info", "--json").json["kinds"] == {} and cli("cache", "prune").code == 0
    kept, gone, damaged = rows = rows_of(tmp_path, 3)
    fill_cache(rows, cache, workers=1)
    sound, orphan, cut = (cache.scan_slot(row).path for row in rows)
    Path(gone["volume"]).unlink()
    os.truncate(cut, 100)
    costly = ["models/colipri/model.safetensors", "knowledge-v1/ab12.sqlite"]
    foreign = ["notes.txt", "volumes/ab/mine.scan", f"volumes/ab/{'c' * 30}.scan", "models/mine/model.safetensors"]
    for name in costly + foreign:
        (cache.directory / name).parent.mkdir(parents=True, exist_ok=True)
        (cache.directory / name).write_text("not an entry")
    outside = shutil.copytree(orphan.parent, tmp_path / "outside")
    (cache.staging / next(name for name in ("00", "01", "02", "03") if not (cache.staging / name).exists())).symlink_to(
        outside
    )

    def present(names):
        return [(cache.directory / name).exists() for name in names]

    kinds, prunable = cli("cache", "info", "--json").json["kinds"], orphan.stat().st_size + 100
    assert kinds["scans"] == {"files": 3, "bytes": sound.stat().st_size + prunable, "prunable_bytes": prunable}
    assert [kinds[kind]["files"] for kind in ("models", "reports", "other")] == [1, 1, 4]
    assert "scans" in cli("cache", "info").stdout
    assert cli("cache", "prune", "--dry-run", "--json").json["bytes"] == prunable and orphan.exists()
    assert cli("cache", "prune", "--older-than", 1, "--json").json["files"] == 2
    assert present([sound, orphan, cut]) == [True, False, False]
    assert fill_cache([kept, damaged], cache, workers=1).reused == 1
    cli("cache", "prune", "--older-than", 0)
    assert set(cli("cache", "info", "--json").json["kinds"]) == {"models", "reports", "other"}
    cli("cache", "prune", "--models", "--reports", "--older-than", 0)
    assert present(costly + foreign) == [False] * 2 + [True] * 4 and (outside / orphan.name).exists()
