"""Opens a text log however it was compressed, archived or encoded, and cuts it into blocks of whole lines.

A file's first bytes say what it is. Its name is not trusted.
"""

import bz2
import codecs
import contextlib
import gzip
import itertools
import lzma
import math
import re
import tarfile
import zipfile
import zlib
from collections.abc import Iterator
from pathlib import Path, PurePosixPath
from typing import Any, NamedTuple

import charset_normalizer
import numpy as np

BLOCK_BYTES = 2**21
MAX_LINE_BYTES = 2**20
_MAX_LAYERS = 3
_TRAINING_FILES = ("train.txt", "dac_sample.txt")
_NOT_A_LOG = re.compile(r"(^|/)(__MACOSX/|(\.|readme|licen[cs]e)[^/]*$)", re.IGNORECASE)
_COMPRESSIONS: dict[bytes, Any] = {b"\x1f\x8b": gzip, b"BZh": bz2, b"\xfd7zXZ\0": lzma}
_UNREADABLE = {
    b"PAR1": "this is a parquet file inside an archive; unpack it first",
    b"\x28\xb5\x2f\xfd": "this file is compressed with Zstandard; unpack it first, with `zstd -d`",
    b"\xd0\xcf\x11\xe0": "this is an Excel workbook; use the file that it was made from",
    b"version https://git-lfs": "this is a Git LFS pointer, not the data; fetch that with `git lfs pull`",
}
# Values are ASCII, so Latin-1 can stand for every 8-bit encoding: only a title could tell them apart.
_ENCODINGS = ["utf_8", "latin_1", "utf_16", "utf_16_le", "utf_16_be", "utf_32", "utf_32_le", "utf_32_be"]
_DAMAGE = (EOFError, OSError, zlib.error, lzma.LZMAError, tarfile.TarError, zipfile.BadZipFile)


class Block(NamedTuple):
    first_line: int  # counted from 1
    lines: int
    text: bytes  # UTF-8, in which every line ends in "\n"
    is_open: bool = False  # whether the file ended without that of its last line


def blocks(path: Path) -> Iterator[Block]:
    line, rest = 1, b""
    with path.open("rb") as file:
        try:
            for data in _as_utf8(_unpack(file, _MAX_LAYERS)):
                data = rest + data
                # A final "\r" waits for the next read, which may begin with its "\n".
                end = (data.rfind(b"\n") + 1) or (data.rfind(b"\r", 0, -1) + 1)
                rest = data[end:]
                if end:
                    block = _block(line, data[:end])
                    yield block
                    line += block.lines
                if len(rest) > MAX_LINE_BYTES:
                    raise ValueError(
                        f"line {line} is over {MAX_LINE_BYTES:,} bytes long: this is no click log"
                    )
        except _DAMAGE as error:
            where = f", at or after line {line}" if line > 1 else ""
            raise ValueError(f"the file is cut short or damaged{where} ({error}); fetch it again") from None
    if rest:
        yield _block(line, rest + b"\n")._replace(is_open=not rest.endswith(b"\r"))


def _block(first_line: int, text: bytes) -> Block:
    if b"\r" in text:
        text = text.replace(b"\r\n", b"\n").replace(b"\r", b"\n")
    return Block(first_line, int(np.count_nonzero(np.frombuffer(text, np.uint8) == ord("\n"))), text)


def _unpack(file: Any, layers: int) -> Iterator[bytes]:
    if layers < 0:
        raise ValueError(f"the log is packed more than {_MAX_LAYERS} layers deep; unpack it first")
    start = file.read(512)
    file.seek(0)
    for magic, cause in _UNREADABLE.items():
        if start.startswith(magic):
            raise ValueError(cause)
    for magic, module in _COMPRESSIONS.items():
        if start.startswith(magic):
            with module.open(file) as inner:
                yield from _unpack(inner, layers - 1)
            return
    if start.startswith(b"PK\3\4"):
        yield from _from_zip(file, layers - 1)
    elif start[257:262] == b"ustar":
        yield from _from_tar(file, layers - 1)
    else:
        yield from iter(lambda: file.read(BLOCK_BYTES), b"")


def _from_zip(file: Any, layers: int) -> Iterator[bytes]:
    with zipfile.ZipFile(file) as archive, contextlib.ExitStack() as stack:
        names = [member.filename for member in archive.infolist() if not member.is_dir()]
        if "[Content_Types].xml" in names or "content.xml" in names:
            raise ValueError("this is a spreadsheet's workbook; use the file that it was made from")
        try:
            inner = stack.enter_context(archive.open(_choose(names)))
        except RuntimeError as error:  # a password, or a method that zipfile lacks
            raise ValueError(f"cannot open this zip archive ({error}); unpack it first") from None
        yield from _unpack(inner, layers)


def _from_tar(file: Any, layers: int) -> Iterator[bytes]:
    """Listing a compressed tar means unpacking all of it, so a training file is read as soon as it comes by."""
    with tarfile.open(fileobj=file, mode="r:") as archive:
        names: list[str] = []
        done = False
        for member in archive:
            if member.isfile():
                names.append(member.name)
                if not done and PurePosixPath(member.name).name in _TRAINING_FILES:
                    yield from _unpack(archive.extractfile(member), layers)
                    done = True
        name = _choose(names)
        if not done:
            yield from _unpack(archive.extractfile(name), layers)
    while file.read(BLOCK_BYTES):  # the compression's checksum is checked at the very end
        pass


def _choose(names: list[str]) -> str:
    logs = [name for name in names if PurePosixPath(name).name in _TRAINING_FILES]
    logs = logs or [name for name in names if not _NOT_A_LOG.search(name)]
    if not logs:
        raise ValueError(f"the archive holds no log, only {names[:5]}")
    if len(logs) > 1:
        raise ValueError(
            f"the archive holds {len(logs)} possible logs, such as {logs[:3]}; unpack the one you want"
        )
    return logs[0]


def _as_utf8(chunks: Iterator[bytes]) -> Iterator[bytes]:
    first = next(chunks, b"")
    guess = charset_normalizer.from_bytes(first[:4096], cp_isolation=_ENCODINGS, threshold=math.inf).best()
    assert guess is not None  # Any bytes are Latin-1.
    for text in codecs.iterdecode(itertools.chain([first], chunks), guess.encoding, errors="replace"):
        yield text.removeprefix("\ufeff").encode()
