"""The groups and organs that the papers average findings over."""

from collections.abc import Mapping, Sequence

from ctvlp.reports import Vocabulary

GROUPS = {
    "airway": ("Peribronchial thickening", "Bronchiectasis"),
    "alveolar": ("Lung opacity", "Consolidation", "Mosaic attenuation pattern"),
    "interstitial": ("Pulmonary fibrotic sequela",),
    "pleural": ("Pericardial effusion", "Hiatal hernia"),
    "nodular": ("Lung nodule", "Lymphadenopathy"),
    "vascular": ("Arterial wall calcification", "Coronary artery wall calcification", "Cardiomegaly"),
}
"""SCALE-VLP's, as they reproduce its table. They are not anatomy: its "pleural" holds no pleural finding."""
ALL_GROUPS = "all six"
NO_ORGAN = "unmapped"


def finding_sets(labels: Mapping[str, Sequence[str]]) -> dict[str, dict[str, list[str]]]:
    """`groups` and `organs`, each with its findings. One that stands for several labels belongs where they all do."""
    vocabulary = Vocabulary.default()
    known = {name: {vocabulary.canonical(label) for label in own} for name, own in labels.items()}
    listed = GROUPS | {ALL_GROUPS: tuple(name for members in GROUPS.values() for name in members)}
    groups = {group: [name for name in labels if known[name] <= set(members)] for group, members in listed.items()}
    organs: dict[str, list[str]] = {organ: [] for organ in (*vocabulary.organs, NO_ORGAN)}
    for name, own in labels.items():
        found = {vocabulary.organ_of(label) for label in own}
        organs.setdefault((found.pop() if len(found) == 1 else None) or NO_ORGAN, []).append(name)
    if len(organs[NO_ORGAN]) == len(labels):
        organs = {}
    kinds = {"groups": groups, "organs": organs}
    return {kind: {group: names for group, names in sets.items() if names} for kind, sets in kinds.items()}
