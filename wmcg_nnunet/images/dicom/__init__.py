"""Reads DICOM files into frames, series and volumes, and writes DICOM SEG and RTSTRUCT files."""

from wmcg_nnunet.images.dicom.imports import import_pydicom

import_pydicom()
