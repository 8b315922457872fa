"""Manifests, the cache of resampled scans, and batches."""

from ctvlp.data.cache import VolumeCache, cache_directory
from ctvlp.data.checking import CheckReport, check_studies
from ctvlp.data.export import ExportReport, export_int8
from ctvlp.data.filling import CacheReport, fill_cache
from ctvlp.data.findings import finding_names
from ctvlp.data.manifest import read_manifest, write_manifest
from ctvlp.data.rows import image_of, labels_of, scan_of
from ctvlp.data.studies import load_studies

__all__ = [
    "CacheReport",
    "CheckReport",
    "ExportReport",
    "VolumeCache",
    "cache_directory",
    "check_studies",
    "export_int8",
    "fill_cache",
    "finding_names",
    "image_of",
    "labels_of",
    "load_studies",
    "read_manifest",
    "scan_of",
    "write_manifest",
]
