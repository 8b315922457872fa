"""Reading scans and masks, and putting them on a model's grid."""

from ctvlp.volumes.scan_file import ScanFile
from ctvlp.volumes.volume import Volume

__all__ = ["ScanFile", "Volume"]
