"""The record of each file in an output directory: its checksum, its scan, its model, its volumes and its review."""

import hashlib
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import NotRequired, TypedDict

from filelock import FileLock

from wmcg_nnunet.errors import InputError
from wmcg_nnunet.files import read_json, write_json
from wmcg_nnunet.inference.provenance import Identity, compute_file_digest
from wmcg_nnunet.inference.review.schema import Review

RECORD_DIRECTORY = ".wmcg"


class VolumeRow(TypedDict):
    """A row of volumes.csv."""

    case: str
    organ: str  # the name of the label or region
    volume_ml: float
    label: str  # its mask values, separated by spaces
    # By channel name, and None without a voxel. Each becomes a column. Records of release 0.4 and earlier have none.
    mean_intensities: NotRequired[dict[str, float | None]]


@dataclass
class Record:
    name: str  # relative to the output directory
    digests: list[str] = field(default_factory=list)  # of the file, then of the one that it replaced
    volumes: list[VolumeRow] = field(default_factory=list)  # the rows of volumes.csv, for a mask
    source: Identity = field(default_factory=Identity)
    model: Identity = field(default_factory=Identity)
    review: Review | None = None  # for a mask, unless release 0.4 or earlier wrote it


def _read_record(path: Path) -> Record:
    content = read_json(path)
    source = Identity(**content.get("source", {}))
    model = Identity(**content.get("model", {}))
    review = Review.from_dict(content["review"]) if content.get("review") else None
    return Record(content["name"], content["digests"], content["volumes"], source, model, review)


class RecordStore:
    """Runs that share a directory hold `lock` from their last check until their files are in place."""

    def __init__(self, directory: Path) -> None:
        self.directory = directory
        (directory / RECORD_DIRECTORY).mkdir(parents=True, exist_ok=True)
        self.lock = FileLock(directory / RECORD_DIRECTORY / "lock")

    def _get_path(self, name: str) -> Path:
        return self.directory / RECORD_DIRECTORY / f"{hashlib.sha256(name.encode()).hexdigest()[:32]}.json"

    def find(self, name: str) -> Record | None:
        """Return the record of the file `name`, if both exist. The file may have been edited."""
        path = self._get_path(name)
        return _read_record(path) if path.is_file() and (self.directory / name).is_file() else None

    def find_masks(self) -> list[Record]:
        """Return the records of the masks that exist, oldest first."""
        paths = (self.directory / RECORD_DIRECTORY).glob("[!.]*.json")
        records = map(_read_record, sorted(paths, key=lambda path: path.stat().st_mtime_ns))
        return [record for record in records if record.volumes and (self.directory / record.name).is_file()]

    def is_current(self, record: Record) -> bool:
        """Return whether the file has the newest digest in `record`."""
        return compute_file_digest(self.directory / record.name) == record.digests[0]

    def is_unedited(self, name: str) -> bool:
        """Return whether `name` exists as a prediction wrote it."""
        record = self.find(name)
        return record is not None and compute_file_digest(self.directory / name) in record.digests

    def require_replaceable(self, name: str) -> None:
        if (self.directory / name).exists() and not self.is_unedited(name):
            raise InputError(
                f"{self.directory / name} was edited or is not an earlier prediction, so it was not overwritten. Move "
                "it, or choose another output directory."
            )

    def remove_if_unedited(self, name: str) -> None:
        if self.is_unedited(name):
            (self.directory / name).unlink()

    def save(self, record: Record, temporary_path: Path) -> None:
        """Record the file at `temporary_path`, just before it replaces `record.name`."""
        # With the old file's digest too, a kill before the replacement leaves a file that counts as unedited.
        paths = temporary_path, self.directory / record.name
        digests = [compute_file_digest(path) for path in paths if path.exists()]
        write_json(self._get_path(record.name), asdict(record) | {"digests": digests})
