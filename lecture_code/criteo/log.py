"""A click log in memory: as tensors for a model, and as an Arrow batch, which still knows what is missing."""

from dataclasses import dataclass

import numpy as np
import pyarrow as pa
import torch

LABEL = "label"
COUNTS = tuple(f"I{number}" for number in range(1, 14))
IDS = tuple(f"C{number}" for number in range(1, 27))
SCHEMA = pa.schema([(LABEL, pa.int8()), *((name, pa.int64()) for name in COUNTS + IDS)])


@dataclass(frozen=True, eq=False, repr=False)
class ClickLog:
    """One row for each advertisement shown. A missing count or id is 0."""

    labels: torch.Tensor | None  # float32 [N], 1 for a click; None for an unlabelled file
    dense: torch.Tensor  # float32 [N, 13], the counts as written
    sparse: torch.Tensor  # int64 [N, 26], the hashed ids

    def __len__(self) -> int:
        return len(self.dense)

    def __getitem__(self, rows: slice | torch.Tensor) -> "ClickLog":
        """The rows picked by a slice, or by a 1-D tensor of indices or booleans."""
        if not isinstance(rows, slice) and np.ndim(rows) != 1:
            raise TypeError("index a ClickLog with a slice or a 1-D tensor; row i alone is log[i : i + 1]")
        labels = None if self.labels is None else self.labels[rows]
        return ClickLog(labels, self.dense[rows], self.sparse[rows])

    def to(self, device: torch.device | str) -> "ClickLog":
        labels = None if self.labels is None else self.labels.to(device)
        return ClickLog(labels, self.dense.to(device), self.sparse.to(device))

    def __repr__(self) -> str:
        return f"ClickLog({len(self):,} rows{', unlabelled' if self.labels is None else ''})"


def to_log(batches: list[pa.RecordBatch]) -> ClickLog:
    """Join batches that follow `SCHEMA`, with or without its label. The list is emptied, to free memory early."""
    rows = sum(len(batch) for batch in batches)
    labelled = LABEL in batches[0].schema.names
    labels = np.empty(rows, np.float32)
    dense = np.empty((rows, len(COUNTS)), np.float32)
    sparse = np.empty((rows, len(IDS)), np.int64)
    start = 0
    while batches:
        batch = batches.pop(0)
        stop = start + len(batch)
        if labelled:
            labels[start:stop] = batch[LABEL].to_numpy()
        for matrix, names in (dense, COUNTS), (sparse, IDS):
            _fill(columns := np.empty((len(names), len(batch)), matrix.dtype), [batch], names)
            matrix[start:stop] = columns.T
        start = stop
    return ClickLog(
        torch.from_numpy(labels) if labelled else None, torch.from_numpy(dense), torch.from_numpy(sparse)
    )


def to_columns(batches: list[pa.RecordBatch], pinned: bool) -> ClickLog:
    """`to_log`, but each column stays in one piece, as in the file. A GPU transposes far faster than the host."""
    rows, labelled = sum(len(batch) for batch in batches), LABEL in batches[0].schema.names
    labels = torch.empty(rows, dtype=torch.float32, device="cpu", pin_memory=pinned)
    dense = torch.empty(len(COUNTS), rows, dtype=torch.float32, device="cpu", pin_memory=pinned)
    sparse = torch.empty(len(IDS), rows, dtype=torch.int64, device="cpu", pin_memory=pinned)
    if labelled:
        np.concatenate([batch[LABEL].to_numpy() for batch in batches], out=labels.numpy())
    _fill(dense.numpy(), batches, COUNTS)
    _fill(sparse.numpy(), batches, IDS)
    return ClickLog(labels if labelled else None, dense.T, sparse.T)


def _fill(columns: np.ndarray, batches: list[pa.RecordBatch], names: tuple[str, ...]) -> None:
    """Copy int64 columns, with 0 for what is missing. Multiplying by the validity bits is quicker than `fill_null`."""
    for row, name in zip(columns, names, strict=True):
        for batch in batches:
            column, target, row = batch.column(name), row[: len(batch)], row[len(batch) :]
            (validity, data), start = column.buffers(), column.offset
            values = np.frombuffer(data, np.int64, len(column), 8 * start)
            if column.null_count:
                bits = np.frombuffer(validity, np.uint8, offset=start // 8)
                present = np.unpackbits(bits, count=start % 8 + len(column), bitorder="little")[start % 8 :]
                np.multiply(values, present, out=target, casting="unsafe")
            else:
                target[:] = values
