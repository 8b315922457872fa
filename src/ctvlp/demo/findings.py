"""CT-RATE's findings as a phantom shows them: where they belong, but larger and plainer than in life."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from itertools import product

import numpy as np

from ctvlp.demo.anatomy import AIR, AORTA, ESOPHAGUS, FLUID, TISSUE, Chest, draw_heart
from ctvlp.demo.canvas import Shape

GRADES = ("none", "mild", "moderate", "severe")
FINDINGS = (
    "Arterial wall calcification",
    "Cardiomegaly",
    "Hiatal hernia",
    "Emphysema",
    "Lung nodule",
    "Lung opacity",
    "Pleural effusion",
    "Consolidation",
)
LESION_IDS = {name: number for number, name in enumerate((n for n in FINDINGS if n != "Cardiomegaly"), start=1)}
"""The values of the lesion label map. A large heart is no lesion: the organ mask has it."""

_CALCIUM, _ORAL_CONTRAST, _GROUND_GLASS, _NODULE = 1100.0, 600.0, -350.0, 400.0
_CARDIOTHORACIC_RATIOS = ((0.36, 0.42), (0.52, 0.55), (0.57, 0.60), (0.62, 0.65))  # by grade
_DIRECTIONS = np.array([d / np.linalg.norm(d) for d in np.array(list(product((-1, 0, 1), repeat=3))) if d.any()])


@dataclass(frozen=True)
class Lesion:
    """The truth about a finding that is present."""

    grade: int  # an index into GRADES
    size: float | None = None  # mm
    side: str | None = None  # "left", "right" or "bilateral"


def draw_findings(chest: Chest, grades: Mapping[str, int], rng: np.random.Generator) -> dict[str, Lesion]:
    """Draw the heart, and each finding whose grade is above 0."""
    grade = grades.get("Cardiomegaly", 0)
    width = 2 * chest.half_width * rng.uniform(*_CARDIOTHORACIC_RATIOS[grade])
    draw_heart(chest, width, rng)
    lesions = {"Cardiomegaly": Lesion(grade, width)} if grade else {}
    for name, draw in _PAINTERS.items():
        if grades.get(name):
            lesions[name] = draw(chest, grades[name], LESION_IDS[name], rng)
    return lesions


def _graded(rng: np.random.Generator, grade: int, *ranges: tuple[float, float]) -> float:
    """A value from the mild, the moderate or the severe range."""
    return rng.uniform(*ranges[grade - 1])


def _side(rng: np.random.Generator, bilateral: float) -> str:
    return "bilateral" if rng.random() < bilateral else str(rng.choice(["left", "right"]))


def _clear_lung(chest: Chest, side: str) -> np.ndarray:
    """Lung that no finding has taken, so that none hides another."""
    return chest.lung(side) & (chest.canvas.lesions == 0)


def _find_room(chest: Chest, clear: np.ndarray, radius: float, rng: np.random.Generator, lift: float = 0) -> np.ndarray:
    """A random point with `radius` mm of `clear` around it, or as much as can be had. `lift` favours the apex."""
    canvas = chest.canvas
    candidates = np.column_stack(np.unravel_index(rng.choice(np.flatnonzero(clear), 96), clear.shape))
    probes = np.rint(np.concatenate([_DIRECTIONS, _DIRECTIONS / 2]) * radius / canvas.spacing).astype(int)
    probed = np.ravel_multi_index(tuple((candidates[:, None] + probes).T), clear.shape, mode="clip")
    points = candidates * canvas.spacing + canvas.affine[:3, 3]
    return points[np.argmax(clear.ravel()[probed].mean(axis=0) + lift * points[:, 2] / chest.apex)]


def _scatter(
    chest: Chest, side: str, radii: list[float], hu: float, label: int, rng: np.random.Generator, lift: float = 0
) -> None:
    """Balls with lung between them, dealt to the sides in turn."""
    sides = rng.permutation(["left", "right"] if side == "bilateral" else [side])
    for number, radius in enumerate(radii):
        clear = _clear_lung(chest, sides[number % len(sides)])
        centre = _find_room(chest, clear, radius + 6, rng, lift)
        chest.canvas.paint(chest.canvas.ellipsoid(centre, [radius] * 3).within(clear), hu, lesion=label)


def _calcification(chest: Chest, grade: int, label: int, rng: np.random.Generator) -> Lesion:
    """A sleeve of calcium on the descending aorta. Its size is its length."""
    canvas, top = chest.canvas, chest.aorta[-2]
    length = _graded(rng, grade, (55, 70), (85, 105), (120, 140))
    middle = top[2] - length / 2 - rng.uniform(0, 145 - length) / 2
    box = canvas.box((*top[:2], middle), (24, 24, length / 2))
    x, y, z = canvas.coordinates(box)
    wall = 4.5 - np.abs(np.hypot(x - top[0], y - top[1]) - chest.aorta_radius + 1)
    sleeve = Shape(box, canvas.cover(np.minimum(wall, length / 2 - np.abs(z - middle))))
    canvas.paint(sleeve, _CALCIUM, organ=AORTA, lesion=label)
    return Lesion(grade, length)


def _hernia(chest: Chest, grade: int, label: int, rng: np.random.Generator) -> Lesion:
    """A pouch of stomach behind the heart, with gas above swallowed contrast. Its size is its width."""
    canvas = chest.canvas
    radius = _graded(rng, grade, (25, 27), (29, 31), (33, 36))
    centre = chest.hiatus + np.array([radius - 22, radius - 22, 0.7 * radius])
    radii = radius * np.array([1, 0.9, 1.2])
    canvas.paint(canvas.ellipsoid(centre, radii), TISSUE, organ=ESOPHAGUS, lesion=label)
    lumen = canvas.ellipsoid(centre, radii - 5)
    gas = canvas.cover(canvas.coordinates(lumen.box)[1] - centre[1])  # the patient lies supine
    canvas.paint(lumen, _ORAL_CONTRAST + gas * (AIR - _ORAL_CONTRAST))
    return Lesion(grade, 2 * radius)


def _effusion(chest: Chest, grade: int, label: int, rng: np.random.Generator) -> Lesion:
    """Fluid that lies level along the back, in the lung's place. Its size is its depth."""
    canvas, side = chest.canvas, _side(rng, bilateral=0.5)
    depth = _graded(rng, grade, (30, 36), (42, 48), (54, 62))
    lung, (_, y, _) = chest.lung(side), canvas.coordinates()
    back = y.ravel()[lung.any(axis=(0, 2))].min() - canvas.spacing[1] / 2
    box = canvas.box((0, back, 0), (np.inf, depth, np.inf))
    x, y, _ = canvas.coordinates(box)
    half = {"left": x < 0, "right": x > 0, "bilateral": True}[side]
    # The lung's soft edge is filled too, or a dark line would run between the fluid and the chest wall.
    in_cavity = np.abs(x / chest.half_width) ** 2.6 + np.abs(y / chest.half_depth) ** 2.6 < 1.1
    pleura = in_cavity & (canvas.organs[box] == 0)
    level = canvas.cover(back + depth - y) * half
    canvas.paint(Shape(box, level * (pleura & (canvas.hu[box] < FLUID))), FLUID)
    canvas.paint(Shape(box, level * lung[box]), FLUID, organ=0, lesion=label)
    return Lesion(grade, depth, side)


def _consolidation(chest: Chest, grade: int, label: int, rng: np.random.Generator) -> Lesion:
    """Airless lung that open bronchi run through. Its size is its height."""
    canvas, side = chest.canvas, _side(rng, bilateral=0)
    radius = _graded(rng, grade, (37, 40), (43, 46), (49, 53))
    clear = _clear_lung(chest, side)
    centre = _find_room(chest, clear, radius, rng)
    canvas.paint(canvas.ellipsoid(centre, radius * np.array([0.95, 1.05, 1.15])).within(clear), TISSUE, lesion=label)
    solid = canvas.lesions == label
    for direction in rng.choice(_DIRECTIONS, 10, replace=False):
        canvas.paint(canvas.rod(centre + 12 * direction, centre + 0.85 * radius * direction, 4).within(solid), AIR)
    return Lesion(grade, float(solid.any(axis=(0, 1)).sum() * canvas.spacing[2]), side)


def _nodules(chest: Chest, grade: int, label: int, rng: np.random.Generator) -> Lesion:
    """Dense balls, up to the 30 mm at which a nodule becomes a mass. The size is the largest one's diameter."""
    side = _side(rng, bilateral=(0.6, 0.8, 1)[grade - 1])
    size = _graded(rng, grade, (23, 25), (26, 27), (28, 30))
    radii = [size / 2, *rng.uniform(11, size / 2, (5, 8, 11)[grade - 1])]
    _scatter(chest, side, radii, _NODULE, label, rng)
    return Lesion(grade, size, side)


def _opacity(chest: Chest, grade: int, label: int, rng: np.random.Generator) -> Lesion:
    """Patches of ground glass."""
    side = _side(rng, bilateral=(0.6, 0.85, 1)[grade - 1])
    _scatter(chest, side, list(rng.uniform(33, 39, (4, 6, 8)[grade - 1])), _GROUND_GLASS, label, rng)
    return Lesion(grade, side=side)


def _emphysema(chest: Chest, grade: int, label: int, rng: np.random.Generator) -> Lesion:
    """Holes of air in both lungs, most of them near the apices."""
    _scatter(chest, "bilateral", list(rng.uniform(17, 23, (8, 12, 18)[grade - 1])), AIR, label, rng, lift=0.2)
    return Lesion(grade, side="bilateral")


# In drawing order: those with a fixed place first, then those that need the most room.
_PAINTERS: dict[str, Callable[[Chest, int, int, np.random.Generator], Lesion]] = {
    "Hiatal hernia": _hernia,
    "Arterial wall calcification": _calcification,
    "Pleural effusion": _effusion,
    "Consolidation": _consolidation,
    "Lung nodule": _nodules,
    "Lung opacity": _opacity,
    "Emphysema": _emphysema,
}
