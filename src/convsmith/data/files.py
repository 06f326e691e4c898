"""The files below a folder, or in an archive."""

import os
import shutil
import tarfile
import tempfile
import zipfile
import zlib
from collections import defaultdict
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from convsmith.core.errors import InputError
from convsmith.data.listing import check_count
from convsmith.runtime.files import is_dicom, opened
from convsmith.store import DATABASE

MAX_UNPACKED_BYTES = 500 * 10**9
IMAGE_SUFFIXES = (
    *(".jpg", ".jpeg", ".jfif", ".png", ".bmp", ".gif", ".webp", ".tif", ".tiff", ".avif", ".jp2", ".ppm", ".pgm"),
    *(".dcm", ".dicom", ".ima", ".nii", ".nii.gz", ".heic", ".heif", ".svs"),
)
TABLE_SUFFIXES = (".csv", ".tsv", ".xlsx", ".jsonl")
ARCHIVE_SUFFIXES = (".zip", ".tar", ".tgz", ".tar.gz", ".tar.bz2", ".tar.xz")
_NOTE_SUFFIXES: tuple[str, ...] = (
    *TABLE_SUFFIXES,
    *ARCHIVE_SUFFIXES,
    ".parquet",
    ".arrow",
    ".txt",
    ".md",
    ".json",
    ".xml",
    ".yaml",
)
_NOTE_SUFFIXES += (".yml", ".pdf", ".docx", ".html", ".py", ".ipynb", ".mat", ".onnx", ".safetensors", "license")
_SYSTEM_NAMES = {
    "__macosx",
    "thumbs.db",
    "desktop.ini",
    "$recycle.bin",
    "system volume information",
    "@eadir",
    "icon\r",
}


class File(NamedTuple):
    name: str  # below the folder, with forward slashes
    path: str

    @property
    def is_note(self) -> bool:
        """Plainly no image. Any other name may be one: DICOM files have all sorts."""
        return self.name.lower().endswith(_NOTE_SUFFIXES)


def files_below(folder: str | Path) -> list[File]:
    """Each visible file, in order. Links are followed, but not in circles."""
    files = []
    for file in _walk(os.fspath(folder), "", ()):
        files.append(file)
        check_count(len(files), folder)
    return files


def with_series_joined(files: list[File]) -> list[File]:
    """A folder of DICOM files is one volume, which stands in their place."""

    def is_slice(file: File) -> bool:
        with suppress(OSError), opened(file.path) as (_, head):
            return is_dicom(head)
        return False

    by_folder = defaultdict(list)
    for file in files:
        by_folder[File(file.name.rpartition("/")[0], os.path.dirname(file.path))].append(file)
    joined = [file for file in files if file.is_note]
    for folder, own in by_folder.items():
        images = [file for file in own if not file.is_note]
        # A few of them, since a preview or an index may lie among the slices.
        joined += [folder] if any(map(is_slice, images[:: 1 + len(images) // 5])) else images
    return joined


def _walk(folder: str, prefix: str, above: tuple[str, ...]) -> Iterator[File]:
    real = os.path.realpath(folder)
    if real in above:
        return
    try:
        children = sorted(os.scandir(folder), key=lambda child: child.name)
    except OSError as error:
        raise InputError(f"{folder}: {error.strerror}") from None
    if above and any(child.name == DATABASE for child in children):  # a run kept beside its data is no class
        return
    for child in children:
        if child.name.startswith(".") or child.name.lower() in _SYSTEM_NAMES:
            continue
        if os.path.isdir(child) if child.is_symlink() else child.is_dir():
            yield from _walk(child.path, f"{prefix}{child.name}/", (*above, real))
        elif child.is_symlink() or child.is_file():
            yield File(prefix + child.name, child.path)


def check_unpacked_size(size: int, place: object, scratch: Path | None = None) -> None:
    """With `scratch`, it must also fit on that disk."""
    if size > MAX_UNPACKED_BYTES:
        raise InputError(f"{place}: it unpacks to over the limit of {MAX_UNPACKED_BYTES / 1e9:g} GB")
    if scratch and size > shutil.disk_usage(scratch).free:
        raise InputError(f"{place} unpacks to {size / 1e9:.1f} GB, more than the disk has free")


def unpacked(archive: Path, scratch: Path) -> Path:
    """A new folder in `scratch` with the archive's files. Neither library writes outside it."""
    folder = Path(tempfile.mkdtemp(dir=scratch))
    try:
        if zipfile.is_zipfile(archive):
            with _opened_zip(archive) as zipped:
                check_count(len(zipped.infolist()), archive)
                check_unpacked_size(sum(member.file_size for member in zipped.infolist()), archive, scratch)
                for member in zipped.infolist():  # old Windows tools write backslashes
                    member.filename = member.filename.replace("\\", "/")
                zipped.extractall(folder, zipped.infolist())
        else:
            with tarfile.open(archive) as tarred:
                check_unpacked_size(sum(member.size for member in tarred), archive, scratch)
                tarred.extractall(folder, filter="data")
    except (zipfile.BadZipFile, tarfile.TarError, zlib.error, EOFError, RuntimeError) as error:
        raise InputError(f"{archive}: not a readable zip or tar archive: {str(error)[:200]}") from None
    return folder


def _opened_zip(archive: Path) -> zipfile.ZipFile:
    try:
        return zipfile.ZipFile(archive, metadata_encoding="utf-8")  # macOS writes it without saying so
    except UnicodeDecodeError:
        return zipfile.ZipFile(archive)
