"""A chest of random build. x runs to the patient's right, y to the front and z to the head, in mm."""

from dataclasses import dataclass
from itertools import pairwise

import numpy as np

from ctvlp.demo.canvas import Canvas, Shape

# TotalSegmentator's ids, version 2.
LEFT_UPPER, LEFT_LOWER, RIGHT_UPPER, RIGHT_MIDDLE, RIGHT_LOWER = 10, 11, 12, 13, 14
ESOPHAGUS, HEART, AORTA = 15, 51, 52
LOBES = {"left": (LEFT_UPPER, LEFT_LOWER), "right": (RIGHT_UPPER, RIGHT_MIDDLE, RIGHT_LOWER)}

# In HU. The scan is contrast-enhanced, and the lungs are on the dense side so that emphysema stands out.
AIR, LUNG, FAT, FLUID, TISSUE, BLOOD, BONE = -1000.0, -700.0, -100.0, 5.0, 45.0, 260.0, 330.0


@dataclass(frozen=True)
class Chest:
    """A drawn chest, and the landmarks that findings are placed by."""

    canvas: Canvas
    half_width: float  # of the thoracic cavity
    half_depth: float
    base: float  # z of the diaphragm's domes
    apex: float
    aorta: np.ndarray  # its centre line, from the root over the arch to the abdomen
    aorta_radius: float
    hiatus: np.ndarray  # where the esophagus meets the diaphragm

    def lung(self, side: str) -> np.ndarray:
        """The voxels of the left or right lung, or of both ("bilateral")."""
        lobes = LOBES["left"] + LOBES["right"] if side == "bilateral" else LOBES[side]
        return (self.canvas.organs >= lobes[0]) & (self.canvas.organs <= lobes[-1])


def draw_chest(rng: np.random.Generator) -> Chest:
    """Everything but the heart, whose size depends on the findings."""
    build = rng.uniform(0.94, 1.06)
    half_width, half_depth, half_height = (build * rng.uniform(0.96, 1.04, 3) * (138, 94, 125)).tolist()
    wall = rng.uniform(17, 23)
    margin = rng.uniform(2, 7, 3) + np.array([wall, wall + 3, 6])
    extent = 2 * (margin + np.array([half_width, half_depth, half_height]))
    matrix = int(rng.choice([56, 60, 64, 68]))
    canvas = Canvas((matrix, matrix - 8, int(rng.integers(36, 45))), extent)

    base, apex = -half_height * rng.uniform(0.72, 0.82), half_height
    spine = 14 - half_depth
    arch = 0.5 * apex + rng.uniform(-6, 6)
    descending = (rng.uniform(-38, -32), spine + rng.uniform(16, 22))
    aorta = np.array([(8, 26, 0), (10, 26, arch - 20), (-10, 0, arch), (*descending, arch - 20), (*descending, -200)])
    aorta_radius, hiatus = rng.uniform(12, 15), np.array([rng.uniform(4, 10), spine + 44, base])
    chest = Chest(canvas, half_width, half_depth, base, apex, aorta, aorta_radius, hiatus)
    _draw_body(chest, wall, rng)
    _draw_lungs(chest, rng)
    _draw_spine(canvas, spine, rng)
    canvas.paint(canvas.rod((0, spine + 52, arch - 15), (0, spine + 56, 200), rng.uniform(6, 8)), AIR)
    canvas.paint(canvas.rod(chest.hiatus, (-3, spine + 32, 200), rng.uniform(7, 9)), TISSUE, organ=ESOPHAGUS)
    for start, end in pairwise(chest.aorta):
        canvas.paint(canvas.rod(start, end, chest.aorta_radius), BLOOD, organ=AORTA)
    return chest


def draw_heart(chest: Chest, width: float, rng: np.random.Generator) -> None:
    """Draw a heart `width` mm across, mostly left of the midline."""
    canvas = chest.canvas
    radii = width / 2 * np.array([1, rng.uniform(0.66, 0.72), rng.uniform(0.78, 0.86)])
    centre = np.array([-width * rng.uniform(0.13, 0.19), chest.half_depth - radii[1] - 6, chest.base + 0.85 * radii[2]])
    canvas.paint(canvas.ellipsoid(centre, radii + 4), FAT, organ=0)
    canvas.paint(canvas.ellipsoid(centre, radii), TISSUE + 40, organ=HEART)
    canvas.paint(canvas.ellipsoid(centre, radii - 11), BLOOD)  # a heart enlarges by dilating: its wall stays thin


def _section(chest: Chest) -> np.ndarray:
    """How many mm inside the chest wall each voxel of an axial slice lies."""
    x, y, _ = chest.canvas.coordinates()
    return (1 - (np.abs(x / chest.half_width) ** 2.6 + np.abs(y / chest.half_depth) ** 2.6) ** (1 / 2.6)) * 110


def _draw_body(chest: Chest, wall: float, rng: np.random.Generator) -> None:
    canvas, depth = chest.canvas, _section(chest)
    skin, muscle = canvas.cover(depth + wall), canvas.cover(depth + wall * rng.uniform(0.5, 0.8))
    canvas.hu[:] = AIR + skin * (FAT - AIR) + muscle * (TISSUE - FAT)


def _draw_lungs(chest: Chest, rng: np.random.Generator) -> None:
    canvas = chest.canvas
    x, y, z = canvas.coordinates()
    below_apex = _section(chest) - 62 * (z / chest.apex).clip(0) ** 4
    diaphragm = chest.base - ((np.abs(x) - 60) ** 2 + y**2) / 300 + x / 25  # the liver lifts the right dome
    mediastinum = np.abs(x) - rng.uniform(19, 24)
    depth = np.minimum(np.minimum(below_apex, z - diaphragm), np.minimum(mediastinum, chest.apex - z))
    gravity = -15 * y / chest.half_depth
    canvas.paint(Shape((slice(None),) * 3, canvas.cover(depth)), LUNG + rng.uniform(-15, 15) + gravity)

    lower = z < rng.uniform(-25, -5) - 0.9 * y
    right = np.where(lower, RIGHT_LOWER, np.where(z < rng.uniform(5, 20), RIGHT_MIDDLE, RIGHT_UPPER))
    left = np.where(lower, LEFT_LOWER, LEFT_UPPER)
    canvas.organs[:] = np.where(x > 0, right.astype(np.uint8), left.astype(np.uint8)) * (depth > 0)


def _draw_spine(canvas: Canvas, y: float, rng: np.random.Generator) -> None:
    column = canvas.rod((0, y, -200), (0, y, 200), rng.uniform(16, 19))
    z = canvas.coordinates(column.box)[2]
    discs = np.cos(2 * np.pi * (z / rng.uniform(24, 28) + rng.random())).clip(0)
    canvas.paint(column, BONE + rng.uniform(-30, 30) - 150 * discs, organ=0)
