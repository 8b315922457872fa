"""DICOM exports as archives send them, and results to send back."""
