"""What NiiVue needs: its own code, and images in a form that it draws right."""

import re
from importlib import metadata
from pathlib import Path

import nibabel
import numpy as np

from ctvlp.errors import InputError

INSTALL = "Run: pip install 'ctvlp[view]'."


def bundle() -> bytes:
    """NiiVue as a JavaScript module, from its makers' Python package. That exports a notebook widget, not the class."""
    try:
        path = metadata.distribution("ipyniivue").locate_file("ipyniivue/static/widget.js")
    except metadata.PackageNotFoundError:
        raise InputError("the viewer needs the ipyniivue package", INSTALL) from None
    code = Path(str(path)).read_text(encoding="utf-8")
    if not (made := re.search(r'"Creating new Niivue instance".{0,200}?=new ([\w$]+)\(', code)):
        raise InputError("the viewer does not work with this release of ipyniivue", INSTALL)
    return f"{code}\nexport {{ {made[1]} as Niivue }};\n".encode()


def as_nifti(array: np.ndarray, affine: np.ndarray, *, labels: bool = False) -> bytes:
    """An uncompressed file whose axes run to the right, the front and the head, however the scan was stored."""
    image = nibabel.as_closest_canonical(nibabel.Nifti1Image(array, affine, dtype=array.dtype))
    image.header["cal_max"] = 1  # given any range, NiiVue does not go through the voxels for one
    image.header.set_intent("label" if labels else "none")
    return image.to_bytes()
