"""Sums in int16 and float32 are exact, so they give what plain float64 does."""

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from ctvlp.volumes import load_volume
from ctvlp.volumes.spatial.filtering import filter_slices
from tests.volumes.builders import ORIENTATIONS, noise_volume, processor_of, stored_as

axes = st.tuples(st.sampled_from([1, 2, 6, 20]), st.sampled_from([0.5, 1, 1.5, 2, 2.15, 3, 4, 8]))
windows = st.sampled_from([None, (-160, 240), (-1000, 1000), (-1024, 4095), (-1024, 4096), (-32768, 32767)])


def triangle(outputs, factor):
    inputs = max(round(outputs * factor), 1)
    step = inputs / outputs
    distances = np.abs((np.arange(outputs)[:, None] + 0.5) * step - 0.5 - np.arange(inputs))
    weights = (1 - distances / max(step, 1)).round(14).clip(min=0)
    return weights / weights.sum(axis=1, keepdims=True)


@settings(max_examples=200)
@given(st.tuples(axes, axes, axes), windows, st.sampled_from([np.int16, np.float32]), st.sampled_from([0.03, 0.5, 1]))
def test_any_factors_give_the_float64_product_even_at_the_window_s_ends(shrinking, window, dtype, bright_share):
    weights = [triangle(*axis) for axis in shrinking]
    shape, generator = [matrix.shape[1] for matrix in weights], np.random.default_rng(0)
    stored = np.where(generator.random(shape) < bright_share, 32767, generator.integers(-2000, 2000, shape))
    clipped = stored.clip(*window) if window else stored
    expected = np.einsum("ai,bj,ck,ijk->abc", *weights, clipped, optimize=True)
    found = list(filter_slices(stored.astype(dtype), weights, window, whole=True))
    np.testing.assert_allclose(found, expected, rtol=0, atol=1e-8)


@pytest.mark.parametrize("orientation", ORIENTATIONS[::5])
def test_whole_numbers_give_the_same_voxels_however_they_are_stored(orientation):
    scan, processor = stored_as(noise_volume((16, 24, 11)), orientation), processor_of((5, 6, 8))
    placed = {"spacing": scan.spacing, "orientation": orientation, "intensity": "hu"}
    expected = processor.resample(scan.array.astype(np.float64), **placed).voxels
    assert torch.equal(processor.resample(scan.array.astype(np.int16), **placed).voxels, expected)
    raw = (scan.array + 2048).astype(">u2")
    assert torch.equal(processor.resample(raw, intercept=-2048, **placed).voxels, expected)


@pytest.mark.parametrize(
    ("dtype", "extreme", "intercept"),
    [("i2", -32768, -1024), ("u2", 65535, -1024), ("u2", 65535, -32768), ("u2", 40000, -40000), ("i2", 7, 0.5)],
)
def test_an_intercept_never_wraps_or_rounds_a_value(dtype, extreme, intercept):
    stored = np.full((3, 3, 3), 1000, dtype)
    stored[1] = extreme
    found = load_volume(stored, spacing=(1, 1, 1), orientation="LPS", intercept=intercept, intensity="hu")
    np.testing.assert_array_equal(found.array, stored.astype(float) + intercept)
