"""Build the cohort of lung nodules that the manual's results are measured on.

    git clone https://github.com/PabloLION/ct-slicing
    python scripts/build_lidc.py ct-slicing --out lidc

The source holds crops from LIDC-IDRI (Armato et al., 2011; The Cancer Imaging Archive; CC BY 3.0), cut by the Computer
Vision Center of UAB, and its radiologists' majority ratings. The reports are templated from those ratings.

About 15% of the patients are a reserve. Their files are never opened, and their rows are dropped before any use.
"""

import argparse
import hashlib
import random
import shutil
import sys
from pathlib import Path
from typing import Any

import pandas as pd

from ctvlp.core.files import atomic_path, require_free
from ctvlp.errors import InputError

RATINGS = "data/MetadatabyNoduleMaxVoting.xlsx"
FOLDERS = {"volumes": "data/VOIs/image", "nodules": "data/VOIs/nodule_mask"}
SPLITS = {"reserve": 15, "test": 35, "validation": 45, "train": 100}

OPENINGS = (
    "There is a lung nodule measuring {}.",
    "A nodule of {} is observed in the lung.",
    "A pulmonary nodule with a diameter of {} is seen.",
)
CALCIFIED = ("It is calcified.", "Calcification is observed.", "Calcification is present in the nodule.")
NOT_CALCIFIED = ("No calcification is seen.", "Calcification is not present.", "Calcification was not observed.")
GROUND_GLASS = ("It has the density of ground-glass opacity.", "Ground-glass opacity is present throughout.")
PART_SOLID = (
    "It is part-solid, with ground-glass opacity around a core.",
    "Some ground-glass opacity is observed in it.",
)
SOLID = ("It is solid.", "It is solid, without ground-glass opacity.", "Ground-glass opacity was not detected.")
MARGINS = {1: "poorly defined", 2: "indistinct", 3: "partly defined", 4: "fairly sharp", 5: "sharp"}
SHAPES = {1: "linear", 2: "elongated", 3: "ovoid", 4: "nearly round", 5: "round"}
GRADES = {3: "mild", 4: "moderate", 5: "marked"}
IMPRESSIONS = {
    1: ("Benign nodule.", "No sign of malignancy."),
    2: ("Probably benign nodule.", "Malignancy is not suspected."),
    3: ("Indeterminate nodule.", "Malignancy cannot be excluded."),
    4: ("Suspicious for malignancy.", "Malignancy is likely."),
    5: ("Highly suspicious for malignancy.", "Malignancy is very likely."),
}


def split_of(patient: str) -> str:
    draw = int(hashlib.sha256(patient.encode()).hexdigest(), 16) % 100
    return next(split for split, limit in SPLITS.items() if draw < limit)


def report_of(nodule: Any) -> str:
    """A report that states the ratings. Its wording is drawn from the nodule's name alone."""
    rng = random.Random(nodule.file)
    described = [
        rng.choice({1: GROUND_GLASS, 2: GROUND_GLASS, 3: PART_SOLID}.get(nodule.Texture_value, SOLID)),
        f"{rng.choice(['The margin', 'Its border'])} is {MARGINS[nodule.Margin_value]}.",
        f"{rng.choice(['It', 'Its shape'])} is {SHAPES[nodule.Sphericity_value]}.",
    ]
    # An absent finding is only sometimes denied, as in dictation.
    if nodule.Calcification_value != 6:
        described.append(rng.choice(CALCIFIED))
    elif rng.random() < 0.7:
        described.append(rng.choice(NOT_CALCIFIED))
    for name, rating in (("spiculation", nodule.Spiculation_value), ("lobulation", nodule.Lobulation_value)):
        if grade := GRADES.get(rating):
            described.append(rng.choice([f"{grade.title()} {name} is present.", f"There is {grade} {name}."]))
        elif rng.random() < 0.5:
            denials = [f"No {name} is seen.", f"{name.title()} is not present.", f"{name.title()} was not detected."]
            described.append(rng.choice(denials))
    rng.shuffle(described)

    mm = round(nodule.diameter_mm)
    opening = rng.choice(OPENINGS).format(f"{mm / 10} cm" if mm >= 10 and rng.random() < 1 / 3 else f"{mm} mm")
    return f"Findings: {opening} {' '.join(described)} Impression: {rng.choice(IMPRESSIONS[nodule.Malignancy_value])}"


def tables_of(nodules: pd.DataFrame) -> dict[str, pd.DataFrame]:
    rows = pd.DataFrame(
        {
            "volume": "volumes/" + nodules.file,
            "report": [report_of(nodule) for nodule in nodules.itertuples()],
            "patient": nodules.patient_id,
            "split": nodules.patient_id.map(split_of),
        }
    )
    is_decided = nodules.Malignancy_value != 3
    findings = {
        "Calcification": nodules.Calcification_value != 6,
        "Ground-glass opacity": nodules.Texture_value <= 3,
        "Spiculation": nodules.Spiculation_value >= 3,
        "Malignancy": (nodules.Malignancy_value > 3).where(is_decided),
    }
    concepts = {
        "Lobulation": nodules.Lobulation_value >= 3,
        "A poorly defined margin": nodules.Margin_value <= 2,
        "A sharp margin": nodules.Margin_value == 5,
        "A round shape": nodules.Sphericity_value >= 4,
        "A benign nodule": (nodules.Malignancy_value < 3).where(is_decided),
        "A solid nodule": nodules.Texture_value >= 4,
    }
    outlined = rows.assign(segmentation="nodules/" + nodules.file, diameter_mm=nodules.diameter_mm.round(1))
    return {
        "manifest.csv": outlined.join(pd.DataFrame(findings).astype("Int64")),
        "concepts.csv": rows.join(pd.DataFrame(concepts).astype("Int64")),
    }


def build(source: Path, out: Path) -> pd.DataFrame:
    """Write the cohort to the new folder `out`, and return its manifest."""
    require_free(out)
    if not (source / RATINGS).is_file():
        raise InputError(f"it has no {RATINGS}", "Give a checkout of PabloLION/ct-slicing.", source=source)
    nodules = pd.read_excel(source / RATINGS)
    nodules = nodules[nodules.patient_id.map(split_of) != "reserve"]
    nodules = nodules.assign(file=nodules.patient_id + "_R_" + nodules.nodule_id.astype(str) + ".nii.gz")

    is_whole = nodules.file.map(lambda file: all((source / folder / file).is_file() for folder in FOLDERS.values()))
    if not is_whole.any():
        raise InputError("it has none of the rated crops", "Check out data/VOIs too.", source=source)
    if not is_whole.all():
        print("Left out for want of a crop or an outline:", *nodules.file[~is_whole], file=sys.stderr)
    nodules = nodules[is_whole]

    tables = tables_of(nodules)
    with atomic_path(out) as staging:
        for ours, theirs in FOLDERS.items():
            (staging / ours).mkdir(parents=True)
            for file in nodules.file:
                shutil.copyfile(source / theirs / file, staging / ours / file)
        for name, table in tables.items():
            table.to_csv(staging / name, index=False)
    return tables["manifest.csv"]


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("source", type=Path, help="a checkout of PabloLION/ct-slicing")
    parser.add_argument("--out", type=Path, required=True, help="a new folder")
    arguments = parser.parse_args()
    try:
        print(build(arguments.source, arguments.out).split.value_counts().to_string(header=False))
    except InputError as error:
        parser.error(str(error))
