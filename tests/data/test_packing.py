"""A packed batch stands for the very tensors that were once sent whole."""

import pickle

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import ctvlp
from ctvlp.data.dataset.packed import Change, Packed, unpack
from ctvlp.models.losses import LOSS_TERMS, LossTerm
from tests import tiny

EVERYTHING = {"flip_left_right": 0.5, "reorient": 0.5, "shift": 0.2, "intensity_shift": 30}


@given(st.tuples(*[st.integers(1, 5)] * 3), st.tuples(*[st.integers(-6, 6)] * 3), st.booleans(), st.booleans())
def test_a_shift_repeats_the_edge(shape, shifts, flip, transpose):
    volume = torch.arange(2 * np.prod(shape)).view(2, *shape)
    expected = volume.flip(-1) if flip else volume
    expected = expected.transpose(-1, -2) if transpose else expected
    for axis, shift in enumerate(shifts, 1):
        length = expected.shape[axis]
        expected = expected.index_select(axis, (torch.arange(length) - shift).clamp(0, length - 1))
    assert Change((-1,) if flip else (), transpose, shifts).move(volume).equal(expected)


@pytest.fixture
def rows(phantoms):
    rows = phantoms["train"].select(range(4)).to_list()
    rows[1]["organ_mask"] = ""
    return rows


def collator(processor, packed=False):
    collate = ctvlp.StudyCollator(processor, packed=packed)
    collate.epoch_seed = (0, 0)
    return collate


@pytest.mark.filterwarnings("ignore::ctvlp.InputWarning")
def test_a_batch_is_what_augmenting_each_study_at_once_gives(rows):
    processor = tiny.processor("spectrum", augmentation=EVERYTHING)
    collate = collator(processor, packed=True)
    packed = pickle.loads(pickle.dumps(collate(rows)))
    assert packed["pixel_values"].data.dtype == torch.int16
    batch, rng = unpack(packed), np.random.default_rng(collate._seed_for(rows))
    for index, row in enumerate(rows):
        masks = collate.cache.load_organs(row, processor.organs)
        masks = None if masks is None else torch.from_numpy(masks)
        voxels, masks, _ = tiny.augmented(
            processor.augmentation, collate.cache.load(row).voxels, masks, row["report"], rng
        )
        assert batch["pixel_values"][index, 0].equal(processor.feature_extractor.scale(voxels))
        assert not batch["organ_masks"][index].any() if masks is None else batch["organ_masks"][index].equal(masks)
    assert 8 * packed["organ_masks"].data.nbytes == batch["organ_masks"].nbytes


def test_a_loss_term_reads_the_augmented_scans_as_tensors(rows, monkeypatch):
    class Brightness(LossTerm):
        name = "brightness"

        def inputs(self, studies, rng, processor):
            masks = [study.organ_masks is not None and study.organ_masks.sum() for study in studies]
            scans = [processor.feature_extractor.scale(study.voxels) for study in studies]
            return {"scans": torch.stack(scans), "voxels_in_organs": torch.tensor(list(map(int, masks)))}

        def encode(self, batch, rows, model):
            assert batch["pixel_values"][:, 0].equal(batch["scans"])
            assert batch["organ_masks"].flatten(1).sum(1).equal(batch["voxels_in_organs"])
            return {"brightness": batch["pixel_values"].flatten(1).mean(1)}

        def loss(self, rows, model):
            return rows["brightness"].mean()

    monkeypatch.setattr(LOSS_TERMS, "_entries", LOSS_TERMS._entries | {"brightness": Brightness})
    model = tiny.model("spectrum", micro_batch_size=2, loss_terms={"brightness": 1})
    processor = tiny.processor("spectrum", augmentation={"shift": 0.2, "intensity_shift": 30})
    batch = collator(processor.use_loss_terms(model.config), packed=True)(rows)
    torch.testing.assert_close(model(**batch).losses["brightness"], batch["scans"].mean())


@pytest.mark.parametrize("name", ["t3d", "spectrum"])
def test_only_one_micro_batch_is_unpacked_at_a_time(name, rows, monkeypatch):
    collate, sizes, original = collator(tiny.processor(name, augmentation={"shift": 0.2})), set(), Packed.unpack
    whole, packed = (tiny.model(name, micro_batch_size=2) for _ in range(2))
    whole(**collate(rows)).loss.backward()
    collate.packed = True
    batch = collate(rows)
    monkeypatch.setattr(Packed, "unpack", lambda self: sizes.add(len(self)) or original(self))
    packed(**batch).loss.backward()
    assert sizes == {2}
    torch.testing.assert_close(tiny.gradients(packed), tiny.gradients(whole), rtol=0, atol=0)
