"""Arrays and text as one safetensors file, with a checksum of every byte. Reading runs no code from the file."""

import hashlib
import json
import os
import re
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import BinaryIO

import numpy as np
from safetensors import SafetensorError, safe_open
from safetensors.numpy import save_file

from irregular_data.errors import DataError
from irregular_data.files import atomic

CHECKSUM, BLANK = "checksum", "0" * 64  # SHA-256 of the file as it is with BLANK in that place.
FIELD = re.compile(rb'(?<="checksum":")[0-9a-f]{64}')  # Quotes within a text are escaped, so no text can match.
DTYPES = {"F64": "<f8", "I16": "<i2", "I8": "i1"}  # Of the arrays that can be mapped.


def write_archive(path: str | os.PathLike[str], arrays: Mapping[str, np.ndarray], texts: Mapping[str, str]) -> None:
    with atomic(path) as temporary:
        try:
            contiguous = {name: np.asarray(array, order="C") for name, array in arrays.items()}
            save_file(contiguous, temporary, {**texts, CHECKSUM: BLANK})
        except SafetensorError as error:  # It has no other class for a full disk.
            raise OSError(str(error)) from error
        with temporary.open("rb+") as file:
            header = _header(file)
            checksum = _checksum(header, file)
            file.seek(8)
            file.write(FIELD.sub(checksum.encode(), header))


def read_archive(
    path: Path, what: str, keys: Collection[str], mapped: Collection[str] = ()
) -> tuple[dict[str, np.ndarray], dict[str, str]]:
    """The arrays and texts of a saved `what`, whose texts have these keys. The `mapped` arrays stay on disk."""
    path.open("rb").close()  # safetensors would call an unreadable file missing.
    try:
        with safe_open(path, "numpy") as file:
            texts, names = file.metadata() or {}, set(file.keys())
            _verify(path, texts, keys)
            arrays = {name: file.get_tensor(name) for name in names.difference(mapped)}
    except (SafetensorError, ValueError) as error:
        raise DataError(
            f"{str(path)!r} is cut off, damaged or not a saved {what} ({error}). Copy it or save it again."
        ) from None
    return arrays | _mapped(path, names.intersection(mapped)), texts


def _verify(path: Path, texts: dict[str, str], keys: Collection[str]) -> None:
    if set(texts) == set(keys):  # A file from before checksums. In one whose key is damaged, a stray key shows.
        return
    if not set(texts) >= {*keys, CHECKSUM}:
        raise ValueError("its header lacks an entry")
    with path.open("rb") as file:
        if texts[CHECKSUM] != _checksum(_header(file), file):
            raise ValueError("its checksum does not match")


def _header(file: BinaryIO) -> bytes:
    """The layout is a length, a JSON index of that length, then the arrays' bytes."""
    return file.read(int.from_bytes(file.read(8), "little"))


def _checksum(header: bytes, rest: BinaryIO) -> str:
    digest = hashlib.sha256(FIELD.sub(BLANK.encode(), header))
    while block := rest.read(1 << 20):
        digest.update(block)
    return digest.hexdigest()


def _mapped(path: Path, names: Collection[str]) -> dict[str, np.ndarray]:
    """safetensors copies NumPy arrays out, so map them by its index."""
    if not names:
        return {}
    with path.open("rb") as file:
        index = json.loads(_header(file))
        data = np.asarray(np.memmap(path, np.uint8, "c"))[file.tell() :]
    return {name: data[slice(*index[name]["data_offsets"])].view(DTYPES[index[name]["dtype"]]) for name in names}
