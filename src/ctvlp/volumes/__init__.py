"""Reading scans and masks, and putting them on a model's grid."""

from ctvlp.volumes.masks import load_mask, organ_masks
from ctvlp.volumes.processor import CTVolumeProcessor
from ctvlp.volumes.reading import Scan, load_volume
from ctvlp.volumes.resampling import Resampled
from ctvlp.volumes.scan_file import ScanFile
from ctvlp.volumes.volume import Volume

__all__ = ["CTVolumeProcessor", "Resampled", "Scan", "ScanFile", "Volume", "load_mask", "load_volume", "organ_masks"]
