"""Masks that name their structures: DICOM SEG, RTSTRUCT, Slicer's .seg.nrrd and TotalSegmentator's."""
