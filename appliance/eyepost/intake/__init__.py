"""Photo intake: a watched directory, DICOM and uploads."""
