"""Detects corrupt checkpoint files. Neither torch nor nnU-Net verifies a checksum when it loads one.

A .pth file is a zip archive, with a CRC for each member. A .safetensors file has none, so its header gets the CRC of
its data. A program that saves the checkpoint again writes a new header, so an edit does not count as corruption.
"""

import json
import shutil
import struct
import zipfile
import zlib
from pathlib import Path
from typing import Any, BinaryIO

from wmcg_nnunet.errors import InputError

CHECKSUM_KEY = "wmcg_crc32"
HEADER_LENGTH = struct.Struct("<Q")
MAX_HEADER_BYTES = 10**8  # the format's own limit
CHUNK_BYTES = 2**22
READ_ERRORS = (zipfile.BadZipFile, struct.error, EOFError, OSError, ValueError, NotImplementedError)


class CorruptCheckpointError(InputError):
    def __init__(self, path: Path) -> None:
        super().__init__(f"{path} is corrupt or unreadable. Restore it from a backup, or move it elsewhere.")


def _read_header(file: BinaryIO) -> dict[str, Any]:
    (length,) = HEADER_LENGTH.unpack(file.read(HEADER_LENGTH.size))
    return json.loads(file.read(min(length, MAX_HEADER_BYTES)))


def _compute_crc(file: BinaryIO) -> int:
    crc = 0
    while chunk := file.read(CHUNK_BYTES):
        crc = zlib.crc32(chunk, crc)
    return crc


def copy_with_checksum(source: Path, target: Path) -> None:
    """Copy a .safetensors file, and add the checksum to the metadata in its header."""
    with source.open("rb") as reader, target.open("wb") as writer:
        header = _read_header(reader)
        data_offset = reader.tell()
        header["__metadata__"][CHECKSUM_KEY] = str(_compute_crc(reader))
        encoded = json.dumps(header, separators=(",", ":")).encode()
        encoded += b" " * (-len(encoded) % 8)  # keeps the tensors aligned
        writer.write(HEADER_LENGTH.pack(len(encoded)) + encoded)
        reader.seek(data_offset)
        shutil.copyfileobj(reader, writer, CHUNK_BYTES)


def read_checksums(path: Path) -> list[int]:
    """Return the checksums that a checkpoint stores, which identify its content. Some files have none."""
    if path.suffix == ".safetensors":
        with path.open("rb") as file:
            stored = _read_header(file).get("__metadata__", {}).get(CHECKSUM_KEY)
        return [] if stored is None else [int(stored)]
    with zipfile.ZipFile(path) as archive:
        checksums = [member.CRC for member in archive.infolist()]
    return checksums if any(checksums) else []


def verify_checksums(path: Path, metadata_only: bool = False) -> None:
    """Raise CorruptCheckpointError unless the file matches its checksums. `metadata_only` skips the tensors."""
    try:
        if path.suffix == ".safetensors":
            with path.open("rb") as file:
                stored = _read_header(file).get("__metadata__", {}).get(CHECKSUM_KEY)
                if stored is not None and not metadata_only and int(stored) != _compute_crc(file):
                    raise ValueError("the checksum differs")
        else:
            with zipfile.ZipFile(path) as archive:
                for member in archive.infolist():
                    # torch.serialization.set_crc32_options can leave the checksums zero.
                    if member.CRC and (member.filename.endswith(".pkl") or not metadata_only):
                        archive.read(member)
    except READ_ERRORS as error:
        raise CorruptCheckpointError(path) from error
