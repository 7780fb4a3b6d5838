"""Reads single-volume files: NIfTI, NRRD and MetaImage. A file with missing or ambiguous geometry is rejected."""

import re
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from math import prod
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import cast

import nibabel as nib
import numpy as np
import SimpleITK as sitk
from nibabel.filebasedimages import ImageFileError
from nibabel.spatialimages import HeaderDataError, SpatialImage

from wmcg_nnunet.archives import ZIP_ERRORS, StoredFile, extract_files, is_hidden_file
from wmcg_nnunet.errors import InputError
from wmcg_nnunet.images.geometry import check_size, get_array
from wmcg_nnunet.images.itk import convert_from_simpleitk, get_simpleitk_header
from wmcg_nnunet.images.memory import VolumeHeader, check_fits_in_memory

SUFFIX = re.compile(r"\.(nii|nii\.gz|hdr|hdr\.gz|nrrd|nhdr|mha|mhd)$", re.IGNORECASE)
DATA_SUFFIX = re.compile(r"\.(img|raw|zraw)(\.gz)?$", re.IGNORECASE)  # of the file that a detached header describes
HEADER_SUFFIX = re.compile(r"\.(hdr|hdr\.gz|nhdr|mhd)$", re.IGNORECASE)
NIFTI_SUFFIXES = (".nii", ".nii.gz", ".hdr", ".hdr.gz")
MAX_COMPRESSION_RATIO = 1032  # the limit of deflate
TEXT_HEADER_BYTES = 2**16
MAX_HEADER_BYTES = 2**24  # with NIfTI extensions, which can hold every DICOM tag of a series


def remove_suffix(name: str) -> str:
    return SUFFIX.sub("", name)


def _check_is_one_volume(shape: tuple[int, ...], dtype: np.dtype, name: object) -> None:
    if len(shape) < 3 or prod(shape[3:]) != 1 or dtype.kind not in "iuf":
        raise InputError(f"{name} holds {dtype} of shape {shape}. Save one 3D volume of numbers per file.")


def _check_stored_size(header: VolumeHeader, item_bytes: int, max_bytes: int, name: object) -> None:
    """Refuse a header that declares more voxels than `max_bytes` can hold."""
    check_size(header.shape, name)
    if header.voxel_count * item_bytes > max_bytes:
        raise InputError(
            f"{name} is truncated: it is too small for {header.voxel_count:,} voxels. Copy or download it again."
        )


def _load_nifti(path: Path) -> SpatialImage:
    return cast(SpatialImage, nib.load(path, mmap=False))


def _read_nifti_header(path: Path, parts: list[StoredFile], oriented: bool) -> VolumeHeader:
    image = _load_nifti(path)
    data_file = parts[-1]
    max_bytes = data_file.get_size() * (MAX_COMPRESSION_RATIO if data_file.virtual_path.suffix.lower() == ".gz" else 1)
    _check_stored_size(VolumeHeader.from_image(image), image.get_data_dtype().itemsize, max_bytes, parts[0])
    return get_image_header(image, parts[0], oriented)


def _read_itk_header(path: Path, parts: list[StoredFile], oriented: bool) -> VolumeHeader:
    reader = sitk.ImageFileReader()
    reader.SetFileName(str(path))
    reader.ReadImageInformation()
    header = get_simpleitk_header(reader, parts[0])
    _check_stored_size(header, 1, sum(part.get_size() for part in parts) * MAX_COMPRESSION_RATIO, parts[0])
    # ITK substitutes defaults for missing fields.
    field = "space directions" if path.suffix in (".nrrd", ".nhdr") else "ElementSpacing"
    with path.open("rb") as file:
        if oriented and field.lower().encode() not in file.read(TEXT_HEADER_BYTES).lower():
            raise InputError(
                f"{parts[0]} has no {field!r} field, so its geometry is unknown. Export it again from DICOM."
            )
    return header


def _describe_affine(form: np.ndarray) -> str:
    sizes = " × ".join(f"{size:.3g}" for size in nib.affines.voxel_sizes(form))
    return f"{''.join(map(str, nib.aff2axcodes(form)))}, {sizes}"


def _check_orientation(image: SpatialImage, name: object) -> None:
    forms = []
    if not isinstance(image, nib.AnalyzeImage):  # the NIfTI classes derive from AnalyzeImage
        forms = [image.affine]
    elif isinstance(image, nib.Nifti1Pair):
        forms = [form for form, code in (image.get_sform(coded=True), image.get_qform(coded=True)) if code]
    if not forms or not (np.isfinite(forms[0]).all() and np.linalg.det(forms[0])):
        raise InputError(f"{name} has no orientation (no valid qform or sform). Export it again from DICOM.")
    sform = forms[0]
    qform = forms[-1]
    sizes = [nib.affines.voxel_sizes(form) for form in (sform, qform)]
    cosines = (sform[:3, :3] * qform[:3, :3]).sum(0) / (sizes[0] * sizes[1])
    if not np.allclose(sizes[0], sizes[1], rtol=0.01, atol=0) or cosines.min() < np.cos(np.pi / 4):
        raise InputError(
            f"The sform of {name} ({_describe_affine(sform)}) contradicts its qform ({_describe_affine(qform)}), and "
            "programs differ in which one they use. Remove the wrong one, or export it again from DICOM."
        )


def get_image_header(image: SpatialImage, name: object, oriented: bool = True) -> VolumeHeader:
    """Return the header of a nibabel image, which must be one volume and, with `oriented`, have an orientation."""
    header = VolumeHeader.from_image(image)
    _check_is_one_volume(header.shape, header.dtype, name)
    if oriented:
        _check_orientation(image, name)
    return header


def validate_image(image: SpatialImage, name: object, oriented: bool = True) -> nib.Nifti1Image:
    """Load any nibabel `image` as a 3D NIfTI image in memory, with native byte order.

    Args:
        image: The image to validate.
        name: The subject of error messages, such as the image's path.
        oriented: Whether to require an unambiguous orientation.

    Raises:
        InputError: If `image` is not one volume of finite numbers, or lacks a required orientation.
    """
    get_image_header(image, name, oriented)
    voxels = get_array(image)
    if voxels.dtype.kind == "f" and not np.isfinite(voxels).all():
        raise InputError(f"{name} holds NaN or infinite values. Replace them, for example with -1024 in a CT.")
    voxels = voxels.reshape(voxels.shape[:3], order="A").astype(voxels.dtype.newbyteorder("="), copy=False)
    cls = nib.Nifti2Image if isinstance(image.header, nib.Nifti2Header) else nib.Nifti1Image
    header = image.header if isinstance(image, nib.Nifti1Pair) else None
    return cls(voxels, image.affine, header, dtype=voxels.dtype)


def find_data_files(file: StoredFile, siblings: Iterable[StoredFile]) -> list[StoredFile]:
    """Return the `siblings` that hold the voxels of `file` if it is a detached header, and otherwise none."""
    if not HEADER_SUFFIX.search(file.virtual_path.name):
        return []
    stem = remove_suffix(file.virtual_path.name).lower()
    candidates = [sibling for sibling in siblings if DATA_SUFFIX.search(sibling.virtual_path.name)]
    return [candidate for candidate in candidates if DATA_SUFFIX.sub("", candidate.virtual_path.name).lower() == stem]


def _get_suffix(file: StoredFile) -> str:
    return file.virtual_path.name.removeprefix(remove_suffix(file.virtual_path.name)).lower()


def _find_parts(file: StoredFile, siblings: Iterable[StoredFile]) -> list[StoredFile]:
    """Return `file`, followed by its data files if it is a detached header."""
    suffix = _get_suffix(file)
    if not HEADER_SUFFIX.search(suffix):
        return [file]
    candidates = [sibling for sibling in siblings if DATA_SUFFIX.search(sibling.virtual_path.name)]
    # These two formats name their data file in the header, so its stem can differ.
    return [file, *(find_data_files(file, candidates) or (candidates if suffix in (".mhd", ".nhdr") else []))]


@contextmanager
def _stage_parts(parts: list[StoredFile], header_only: bool) -> Iterator[Path]:
    """Yield the first part under a plain name, since the libraries depend on letter case and file name encoding.

    With `header_only`, only the start of each zip member is extracted. Read errors become InputError.
    """
    file = parts[0]
    suffix = _get_suffix(file)

    def get_plain_name(part: StoredFile) -> str:
        data_suffix = DATA_SUFFIX.search(part.virtual_path.name)
        if data_suffix is None:
            return f"volume{suffix}"
        return f"volume{data_suffix[0].lower()}" if suffix in NIFTI_SUFFIXES else part.virtual_path.name

    with TemporaryDirectory() as directory:
        path = Path(directory, get_plain_name(file))
        if file.member and not header_only:
            extract_files(parts, Path(directory), get_plain_name)
        try:
            for part in parts:
                target = Path(directory, get_plain_name(part))
                if not part.member:
                    target.symlink_to(part.path.absolute())
                elif header_only:
                    with part.open() as member:
                        target.write_bytes(member.read(MAX_HEADER_BYTES))
            yield path
        except InputError:
            raise
        except (OSError, ValueError, ImageFileError, HeaderDataError, *ZIP_ERRORS) as error:
            cause = str(error).strip().rpartition("\n")[2].replace(str(path), file.virtual_path.name)
            raise InputError(f"{file} is truncated or unreadable ({cause}). Copy or download it again.") from error


def read_stored_header(file: StoredFile, siblings: Iterable[StoredFile], oriented: bool = True) -> VolumeHeader:
    """Return the shape, data type and affine of `file` without decoding any voxel."""
    parts = _find_parts(file, siblings)
    read_header = _read_nifti_header if _get_suffix(file) in NIFTI_SUFFIXES else _read_itk_header
    with _stage_parts(parts, header_only=True) as path:
        return read_header(path, parts, oriented)


def read_stored_image(file: StoredFile, siblings: Iterable[StoredFile], oriented: bool = True) -> nib.Nifti1Image:
    """Load `file`, unless its header shows that it cannot fit in memory."""
    parts = _find_parts(file, siblings)
    check_fits_in_memory(read_stored_header(file, parts[1:], oriented), file)
    with _stage_parts(parts, header_only=False) as path:
        if _get_suffix(file) in NIFTI_SUFFIXES:
            return validate_image(_load_nifti(path), file, oriented)
        return validate_image(convert_from_simpleitk(sitk.ReadImage(str(path)), file), file, oriented)


def _locate_file(path: Path) -> tuple[StoredFile, Iterable[StoredFile]]:
    """Return the file at `path` and its siblings."""
    if not SUFFIX.search(path.name):
        raise InputError(f"{path} is not a NIfTI, NRRD or MetaImage file. Convert it to one of those formats.")
    return StoredFile(path), map(StoredFile, path.parent.glob("*"))


def read_image_header(path: Path, oriented: bool = False) -> VolumeHeader:
    """Return the shape, data type and affine of a NIfTI, NRRD or MetaImage file without decoding any voxel."""
    return read_stored_header(*_locate_file(path), oriented)


def read_image(path: Path, oriented: bool = True) -> nib.Nifti1Image:
    """Load a NIfTI, NRRD or MetaImage file. With `oriented`, it must have an unambiguous orientation."""
    return read_stored_image(*_locate_file(path), oriented)


def read_labels(path: Path) -> nib.Nifti1Image:
    """Load a label map as uint8 or int16, whatever its stored data type."""
    image = read_image(path, oriented=False)
    values = get_array(image)
    rounded = np.rint(values) if values.dtype.kind == "f" else values
    max_label = rounded.max()
    is_in_range = rounded.min() >= 0 and max_label < 2**15
    if not is_in_range or (rounded is not values and np.abs(rounded - values).max() > 0.01):
        raise InputError(
            f"{path} holds values from {values.min():g} to {values.max():g} that are not valid labels. Save it as "
            f"integers from 0 to {2**15 - 1}, and resample labels with nearest-neighbor interpolation."
        )
    labels = rounded.astype(np.uint8 if max_label < 256 else np.int16, copy=False)
    return type(image)(labels, image.affine, image.header, dtype=labels.dtype)


def find_masks(directory: Path) -> dict[str, Path]:
    """Return the label maps in `directory` by lowercase case name."""
    paths: dict[str, Path] = {}
    for path in sorted(directory.iterdir()):
        stem = remove_suffix(path.name)
        if stem == path.name or is_hidden_file(Path(path.name)) or path.name.lower().endswith(".seg.nrrd"):
            continue
        if paths.setdefault(stem.lower(), path) != path:
            raise InputError(
                f"{directory} has the case {stem} twice, with different letter case or suffix. Remove one file."
            )
    return paths
