"""The container that `torch.save` writes: one pickle, and the bytes of each storage that the pickle refers to.

Since torch 1.6 it is a zip archive of `NAME/data.pkl` and `NAME/data/KEY`. Before, it was five pickles in a row and
then the storages. Reading it here, and not with `torch.load`, needs no torch, finds single tensors without mapping the
file, and works whatever else the pickle holds.
"""

import contextlib
import io
import struct
import zipfile
import zlib
from collections.abc import Iterator
from dataclasses import dataclass

from toolkit._base.text import printable
from toolkit.dtypes import dtype_byte_size
from toolkit.errors import CorruptFileError
from toolkit.hub._formats.pickles import MAX_PICKLE_BYTES, Call, Recorder, rebuild

ZIP_MAGIC = b"PK\x03\x04"
_LEGACY_NUMBER = 0x1950A86A20F9469CFC6C  # the first pickle of the older layout, which protocol 1 spells in digits
_LEGACY_MAGICS = (_LEGACY_NUMBER.to_bytes(10, "little"), b"L%d" % _LEGACY_NUMBER)
_LEGACY_COUNT_BYTES = 8  # before each storage of the older layout stands its number of elements
_PIECE_BYTES = 2**20
# A zip entry's local header: its magic, and the lengths of its name and extra field, which come before its data.
_LOCAL_HEADER = struct.Struct("<4s22xHH")

STORAGE_DTYPES = {
    "torch.BFloat16Storage": "bfloat16",
    "torch.BoolStorage": "bool",
    "torch.ByteStorage": "uint8",
    "torch.CharStorage": "int8",
    "torch.ComplexDoubleStorage": "complex128",
    "torch.ComplexFloatStorage": "complex64",
    "torch.DoubleStorage": "float64",
    "torch.FloatStorage": "float32",
    "torch.HalfStorage": "float16",
    "torch.IntStorage": "int32",
    "torch.LongStorage": "int64",
    "torch.QInt32Storage": "qint32",
    "torch.QInt8Storage": "qint8",
    "torch.QUInt2x4Storage": "quint2x4",
    "torch.QUInt4x2Storage": "quint4x2",
    "torch.QUInt8Storage": "quint8",
    "torch.ShortStorage": "int16",
    "torch.storage.UntypedStorage": "uint8",  # for newer dtypes, which the tensor then names
}


@dataclass(frozen=True)
class Storage:
    key: str
    dtype: str
    nbytes: int


def storage_of(reference: Call) -> Storage:
    """What a persistent id of the pickle refers to."""
    _, kind, key, _, count, *_ = reference.args[0]
    dtype = STORAGE_DTYPES[kind.name.replace("torch.cuda.", "torch.")]
    return Storage(key, dtype, count * dtype_byte_size(dtype))


def is_torch_file(start: bytes) -> bool:
    return start.startswith(ZIP_MAGIC) or any(magic in start[:32] for magic in _LEGACY_MAGICS)


def read_archive(file: io.BufferedIOBase, name: str) -> "ZipArchive | LegacyArchive":
    is_zip = file.read(len(ZIP_MAGIC)) == ZIP_MAGIC
    file.seek(0)
    return ZipArchive(file, name) if is_zip else LegacyArchive(file, name)


class ZipArchive:
    """`recorded` is the pickle as a `Recorder` loads it, and `names` are all that it asks for."""

    def __init__(self, file: io.BufferedIOBase, name: str) -> None:
        self._name = name
        if not zipfile.is_zipfile(file):
            raise CorruptFileError(f"{name} is truncated: its zip archive has no end")
        with zipfile.ZipFile(file) as archive:
            # Every entry lies in one folder, which is named after the file as it was first called.
            self._entries = {entry.filename.partition("/")[2]: entry for entry in archive.infolist()}
        if "data.pkl" not in self._entries:
            raise CorruptFileError(f"{name} is a zip archive, but not one that torch.save wrote")
        pickle_bytes = self._entries["data.pkl"].file_size
        if pickle_bytes > MAX_PICKLE_BYTES:
            raise CorruptFileError(f"{name} has a pickle of {pickle_bytes:,} bytes; the limit is {MAX_PICKLE_BYTES:,}")
        pickled = self._read(file, "data.pkl")
        recorder = Recorder(io.BytesIO(pickled))
        self.recorded = recorder.load()
        self.names = list(recorder.names)
        self.protocol = pickled[1]
        self.is_little_endian = "byteorder" not in self._entries or self._read(file, "byteorder") == b"little"

    def bytes_stored(self, key: str) -> int:
        entry = self._entries.get(f"data/{key}")
        return entry.file_size if entry else 0

    def at_storage(self, file: io.BufferedIOBase, key: str, offset: int) -> io.BufferedIOBase:
        """A stream whose next byte is the one at `offset` in the storage."""
        return self._at_entry(file, f"data/{key}", offset)

    @property
    def has_checksums(self) -> bool:
        """After `torch.serialization.set_crc32_options(False)`, every checksum is written as 0."""
        return self._entries["data.pkl"].CRC != 0

    def damaged_entries(self, file: io.BufferedIOBase) -> Iterator[str]:
        """The entries whose bytes do not give their checksum, such as `data/KEY` for a storage."""
        for entry_name, entry in self._entries.items():
            stream = self._at_entry(file, entry_name, 0)
            checksum = 0
            with contextlib.suppress(zipfile.BadZipFile, zlib.error, EOFError):  # from a compressed entry
                for start in range(0, entry.file_size, _PIECE_BYTES):
                    checksum = zlib.crc32(stream.read(min(_PIECE_BYTES, entry.file_size - start)), checksum)
            if checksum != entry.CRC:
                yield entry_name

    def _read(self, file: io.BufferedIOBase, entry_name: str) -> bytes:
        return self._at_entry(file, entry_name, 0).read(self._entries[entry_name].file_size)

    def _at_entry(self, file: io.BufferedIOBase, entry_name: str, offset: int) -> io.BufferedIOBase:
        entry = self._entries[entry_name]
        file.seek(entry.header_offset)
        magic, name_length, extra_length = _LOCAL_HEADER.unpack(file.read(_LOCAL_HEADER.size))
        if magic != ZIP_MAGIC:
            raise CorruptFileError(printable(f"{self._name} is damaged: the zip header of {entry_name} is not one"))
        file.seek(name_length + extra_length, io.SEEK_CUR)
        # torch compresses nothing but TorchScript's code, and may leave out the checksums that zipfile insists on.
        stream = file if entry.compress_type == zipfile.ZIP_STORED else zipfile.ZipExtFile(file, "r", entry)
        stream.seek(offset, io.SEEK_CUR)
        return stream


class LegacyArchive:
    """The layout from before torch 1.6, with the attributes and methods of `ZipArchive`."""

    is_little_endian = True
    has_checksums = False

    def __init__(self, file: io.BufferedIOBase, name: str) -> None:
        self.protocol = file.read(2)[1]
        file.seek(0)
        for _ in ("magic number", "version", "description of the system"):
            Recorder(file).load()
        recorder = Recorder(file)
        self.recorded = recorder.load()
        self.names = list(recorder.names)
        stored_keys = Recorder(file).load()

        storages: dict[str, Storage] = {}

        def note_storage(reference: Call) -> None:
            if reference.args[0][0] == "storage":  # a whole module's class is a reference too
                storage = storage_of(reference)
                storages[storage.key] = storage

        rebuild(self.recorded, {"pickle.persistent_id": note_storage})
        self._sizes = {key: storages[key].nbytes for key in stored_keys}
        self._offsets: dict[str, int] = {}
        position = file.tell()
        for key in stored_keys:
            self._offsets[key] = position + _LEGACY_COUNT_BYTES
            position = self._offsets[key] + self._sizes[key]
        size = file.seek(0, io.SEEK_END)
        if size < position:
            raise CorruptFileError(f"{name} is truncated: it has {size:,} bytes, and its pickle describes {position:,}")

    def bytes_stored(self, key: str) -> int:
        return self._sizes.get(key, 0)

    def at_storage(self, file: io.BufferedIOBase, key: str, offset: int) -> io.BufferedIOBase:
        file.seek(self._offsets[key] + offset)
        return file

    def damaged_entries(self, file: io.BufferedIOBase) -> Iterator[str]:
        return iter(())
