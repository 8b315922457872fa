"""What TotalSegmentator's labels mean, and which of its structures make up an organ."""

import numpy as np

SIDES = ("left", "right")
LOBES = (
    "lung_upper_lobe_left",
    "lung_lower_lobe_left",
    "lung_upper_lobe_right",
    "lung_middle_lobe_right",
    "lung_lower_lobe_right",
)
HEART_V1 = (
    "heart_myocardium",
    "heart_atrium_left",
    "heart_ventricle_left",
    "heart_atrium_right",
    "heart_ventricle_right",
)
_ABDOMEN = ("spleen", "kidney_right", "kidney_left", "gallbladder", "liver", "stomach")
_ADRENALS = ("adrenal_gland_right", "adrenal_gland_left")


def _pairs(*names: str) -> list[str]:
    return [f"{name}_{side}" for name in names for side in SIDES]


def _vertebrae(**counts: int) -> list[str]:
    return [f"vertebrae_{region}{number}" for region, count in counts.items() for number in range(count, 0, -1)]


_V2 = [
    *(*_ABDOMEN, "pancreas", *_ADRENALS, *LOBES, "esophagus", "trachea", "thyroid_gland"),
    *("small_bowel", "duodenum", "colon", "urinary_bladder", "prostate", *_pairs("kidney_cyst")),
    *("sacrum", *_vertebrae(S=1, L=5, T=12, C=7), "heart", "aorta", "pulmonary_vein", "brachiocephalic_trunk"),
    *("subclavian_artery_right", "subclavian_artery_left", "common_carotid_artery_right", "common_carotid_artery_left"),
    *(*_pairs("brachiocephalic_vein"), "atrial_appendage_left", "superior_vena_cava", "inferior_vena_cava"),
    "portal_vein_and_splenic_vein",
    *(*_pairs("iliac_artery", "iliac_vena", "humerus", "scapula", "clavicula", "femur", "hip"), "spinal_cord"),
    *(*_pairs("gluteus_maximus", "gluteus_medius", "gluteus_minimus", "autochthon", "iliopsoas"), "brain", "skull"),
    *(f"rib_{side}_{number}" for side in SIDES for number in range(1, 13)),
    *("sternum", "costal_cartilages"),
]
_V1_TRUNK = [  # its first 49 of 104
    *(*_ABDOMEN, "aorta", "inferior_vena_cava", "portal_vein_and_splenic_vein", "pancreas", *_ADRENALS, *LOBES),
    *(*_vertebrae(L=5, T=12, C=7), "esophagus", "trachea", *HEART_V1, "pulmonary_artery"),
]
LABEL_NAMES = {"v1": dict(enumerate(_V1_TRUNK, start=1)), "v2": dict(enumerate(_V2, start=1))}
LAST_V1_LABEL = 104

_PARTS = {
    "lung": LOBES,
    "heart": ("atrial_appendage_left", *HEART_V1),
    "adrenal": _ADRENALS,
    "bowel": ("small_bowel", "duodenum", "colon"),
    "bladder": ("urinary_bladder",),
    "kidney": tuple(_pairs("kidney_cyst")),
}


def structures_of(organ: str) -> set[str]:
    """Every name that part of the organ may go by, in either version."""
    name = organ.lower().replace(" ", "_")
    return {organ, name, *_pairs(name), *_PARTS.get(name, ())}


def evident_version(labels: np.ndarray, voxel_ml: float) -> str | None:
    """The version that a label map's anatomy shows, if it does.

    Labels 10 to 12 are lung lobes in v2, and the pancreas and adrenals in v1. Labels 15 to 17 are lobes in v1, and the
    esophagus, trachea and thyroid in v2. Only lungs are large.
    """
    if labels.max() > LAST_V1_LABEL:
        return "v2"
    millilitres = np.bincount(labels[::2, ::2, ::2].ravel(), minlength=18) * 8 * voxel_ml
    lung_ml = {"v1": millilitres[15:18].sum(), "v2": millilitres[10:13].sum()}
    version = max(lung_ml, key=lung_ml.__getitem__)
    return version if lung_ml[version] > max(250, 2 * min(lung_ml.values())) else None
