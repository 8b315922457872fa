"""Reading DICOM series, and writing SEG and SR."""
