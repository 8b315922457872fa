"""A grid that is centred on the chest's or the abdomen's organs, as ORGANIC-3D's makers place theirs.

The organs, the offsets and the steps are theirs (github.com/lzl199704/organic3d, Apache-2.0). Arrays here are indexed
towards the right, the front and the head, as theirs are: the samples and the rounding start at that corner.
"""

from collections.abc import Mapping, Sequence
from dataclasses import replace

import numpy as np
import torch
from scipy import ndimage

from ctvlp.errors import Doubt, VolumeError
from ctvlp.volumes.intensity import INT16_RANGE, IntensityMap
from ctvlp.volumes.io.reading import Scan
from ctvlp.volumes.io.stream import SliceStream
from ctvlp.volumes.mask_formats.totalsegmentator import LABEL_NAMES, evident_version
from ctvlp.volumes.masks import Labels, ids_named, load_mask
from ctvlp.volumes.regions import BODY_HU, find_regions
from ctvlp.volumes.spatial.geometry import compose_affine
from ctvlp.volumes.spatial.grid import LPS, Geometry, GridSpec
from ctvlp.volumes.spatial.resampling import Resampled, resample_stream
from ctvlp.volumes.volume import Volume

ORGANS = {"chest": ("lung", "heart"), "abdomen": ("liver", "spleen", "kidney", "pancreas")}
PELVIS = ("bladder", "prostate")
OFFSETS_MM = {"chest": (-3.6, 3.1, -4.7), "abdomen": (32.8, 15.8, 16.4)}
"""From the centre of the lungs' air, or of the body, to that of `ORGANS`: the makers' mean over 30 and 20 scans."""
SAMPLE_MM = 4
LUNG_HU = -400
CROPPED_WITHOUT_NOTE = 0.5
"""The share of the other region that may lie outside the grid without a note."""


def resample_centred(
    stream: SliceStream,
    spec: GridSpec,
    intensity: IntensityMap,
    regions: Sequence[str] = (),
    organ_mask: Scan | None = None,
    organ_labels: Labels = None,
) -> Resampled:
    """The scan at 1 mm, and from there on a grid about one region's organs. Its `regions` name that one alone.

    Of a chest and an abdomen it takes the one that is among `regions`, or else the longer. HU are rounded at 1 mm
    only, so the voxels are float32.
    """
    scan = _at_one_mm(stream, spec, intensity)
    hu = scan.voxels.numpy().T[::-1, ::-1]
    affine = scan.affine @ _flip_in_plane(hu.shape)
    coarse = hu[::SAMPLE_MM, ::SAMPLE_MM, ::SAMPLE_MM], affine @ compose_affine(np.eye(3), [SAMPLE_MM] * 3)
    sample = Volume(*coarse, frame_of_reference=scan.frame_of_reference, patient=scan.patient)
    spans, doubts = find_regions(*coarse), list(scan.doubts)
    shown = [name for name in ORGANS if name in (scan.regions or ())]
    wanted = [name for name in ORGANS if name in regions]
    choices = [name for name in shown if name in wanted] or shown or wanted or list(ORGANS)
    region = max(choices, key=lambda name: np.ptp(spans.get(name, 0)))

    centre = None if organ_mask is None else _centre_by_mask(_organs(organ_mask, organ_labels, sample), region)
    if centre is None:
        centre = _estimated_centre(sample.array, region)
        if organ_mask is not None:
            names = ", ".join(ORGANS[region])
            doubts.append(Doubt(f"Its organ mask has fewer than two of {names}, so the grid's centre is estimated."))
    sides, steps = np.array(spec.size[::-1]), np.array(spec.spacing)[::-1]
    corner = np.rint(centre - sides * steps / 2)
    first = corner + (steps - 1) / 2
    voxels = _interpolated(hu, first, steps, sides, intensity.fill).clip(*intensity.span)

    def share_cropped(name: str) -> float:
        return _share_outside(sample, spans.get(name, (-np.inf, np.inf)), corner, corner + sides * steps)

    for other in (name for name in shown if name != region and share_cropped(name) > CROPPED_WITHOUT_NOTE):
        doubts.append(Doubt(f"It also shows the {other}, and the model's grid is on the {region}."))
    return replace(
        scan,
        voxels=torch.from_numpy(voxels[::-1, ::-1].T.copy()),
        affine=affine @ compose_affine(np.eye(3), steps, first) @ _flip_in_plane(voxels.shape),
        cropped=share_cropped(region),
        doubts=tuple(doubts),
        regions=(region,) if shown else scan.regions,
        shift=float(corner[2] + (sides[2] * steps[2] - hu.shape[2]) / 2),
        chosen_for=tuple(regions) if stream.chosen_by_region or len(shown) != 1 else None,
    )


def _at_one_mm(stream: SliceStream, spec: GridSpec, intensity: IntensityMap) -> Resampled:
    """The whole field of view, in the whole number of voxels that comes nearest to 1 mm."""
    fitted = replace(spec, size=(1, 1, 1), spacing=None, alignment="center")
    width, height, depth = (max(round(mm), 1) for mm in fitted.cover(Geometry.of(stream.shape, stream.affine)).spacing)
    unclipped = replace(intensity, windows=(INT16_RANGE,), pad_value=intensity.fill)
    values = unclipped if intensity.clip == "after" else intensity
    return resample_stream(stream, replace(fitted, size=(depth, height, width)), values)


def _flip_in_plane(shape: Sequence[int]) -> np.ndarray:
    """The affine that reverses an array's first two axes."""
    return compose_affine(LPS, np.ones(3), (shape[0] - 1, shape[1] - 1, 0))


def _organs(mask: Scan, labels: Labels, sample: Volume) -> dict[str, np.ndarray]:
    """For each organ that the mask shows, the indices (points, 3) of the samples inside it."""
    found = load_mask(mask, sample)
    if isinstance(labels, Mapping):
        names = {int(label): name for name, ids in labels.items() for label in np.ravel(ids)}
    elif labels and labels not in LABEL_NAMES:
        raise VolumeError(f"organ_labels is {labels!r}", 'Give "v1", "v2", or the ids of each organ.')
    else:
        names = found.names or LABEL_NAMES[labels or evident_version(found.array, SAMPLE_MM**3 / 1000) or "v2"]
    organs = *ORGANS["chest"], *ORGANS["abdomen"], *PELVIS
    points = {organ: np.argwhere(np.isin(found.array, ids_named(organ, names))) for organ in organs}
    return {organ: inside for organ, inside in points.items() if len(inside)}


def _centre_by_mask(organs: Mapping[str, np.ndarray], region: str) -> np.ndarray | None:
    """The centroid of a region's organs. An abdomen's height is midway from the liver's top to the pelvis."""
    found, pelvic = ([organs[name] for name in names if name in organs] for names in (ORGANS[region], PELVIS))
    if len(found) < 2:  # a mask of one thing would pass for the spleen, whose label is 1
        return None
    centre = np.concatenate(found).mean(axis=0)
    if region == "abdomen" and pelvic and "liver" in organs:
        heights = np.concatenate([organs["liver"], *pelvic])[:, 2]
        centre[2] = (heights.min() + heights.max() + 1) / 2
    return centre * SAMPLE_MM


def _estimated_centre(sample: np.ndarray, region: str) -> np.ndarray:
    """From the centroid of the body or, for a chest, of the two largest pockets of air inside it."""
    in_plane = ndimage.generate_binary_structure(2, 1)[..., None]
    body = ndimage.binary_fill_holes(_largest_parts(sample > BODY_HU, 1), in_plane)
    if not body.any():
        return np.array(sample.shape) * SAMPLE_MM / 2
    lungs = _largest_parts(body & (sample < LUNG_HU), 2)
    return np.argwhere(lungs if region == "chest" and lungs.any() else body).mean(0) * SAMPLE_MM + OFFSETS_MM[region]


def _largest_parts(mask: np.ndarray, count: int) -> np.ndarray:
    """Up to `count` connected parts of a mask, each more than a tenth of the largest."""
    parts = ndimage.label(mask)[0]
    sizes = np.bincount(parts[mask], minlength=1)
    return np.isin(parts, [part for part in np.argsort(-sizes)[:count] if sizes[part] > sizes.max() / 10])


def _interpolated(hu: np.ndarray, first: np.ndarray, steps: np.ndarray, sides: np.ndarray, fill: int) -> np.ndarray:
    """Trilinear values at `first + steps × index`, where all beyond the array is `fill`."""
    for _ in range(3):  # the last axis, which then becomes the first
        places = first[2] + steps[2] * np.arange(sides[2])
        below, planes = np.floor(places).astype(int), np.moveaxis(hu, 2, 0)
        hu = np.empty((len(places), *planes.shape[1:]), np.float32)
        for out, index, share in zip(hu, below, (places - below).astype(np.float32), strict=True):
            lower, upper = (planes[at] if 0 <= at < len(planes) else fill for at in (index, index + 1))
            out[...] = (1 - share) * lower + share * upper
        first, steps, sides = (np.roll(values, 1) for values in (first, steps, sides))
    return hu


def _share_outside(sample: Volume, span: tuple[float, float], low: np.ndarray, high: np.ndarray) -> float:
    """The share of the body between two heights that lies outside a box of the 1 mm grid."""
    points = np.argwhere(sample.array > BODY_HU)
    heights = points @ sample.affine[2, :3] + sample.affine[2, 3]
    points = points[(span[0] <= heights) & (heights <= span[1])] * SAMPLE_MM
    return float(((points < low) | (points >= high)).any(axis=1).sum() / max(len(points), 1))
