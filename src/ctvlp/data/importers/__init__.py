"""From a dataset as it lies on disk to a manifest. A layout is one function, listed in `LAYOUTS`."""

from ctvlp.data.importers.context import Imported
from ctvlp.data.importers.layouts import LAYOUTS, import_dataset

__all__ = ["LAYOUTS", "Imported", "import_dataset"]
