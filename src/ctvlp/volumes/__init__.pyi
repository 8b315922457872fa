from .io.reading import Scan as Scan, load_volume as load_volume
from .io.scan_file import ScanFile as ScanFile
from .masks import load_mask as load_mask, organ_masks as organ_masks
from .processor import CTVolumeProcessor as CTVolumeProcessor
from .spatial.resampling import Resampled as Resampled
from .volume import Volume as Volume
