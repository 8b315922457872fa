"""An index on disk: `scans.parquet`, `index.json`, and the parts that an unfinished run has left in `.pending`.

Parts are merged into a new `scans.parquet`, which replaces the old one whole. So a reader needs no lock, and never sees
a scan twice. `datasets` passes over hidden files.

Parquet is slow to decode, so a large table also has a copy in `.mapped`, which is mapped into memory as it is: the text
as an Arrow stream, the vectors as float32, and a CRC-32. Its name holds the table's size and time, so a copy that is
out of date is not found. Without a sound copy, the table is read.
"""

import json
import os
import shutil
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from itertools import chain
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
from isal.isal_zlib import crc32

from ctvlp.core.files import PARTIAL_PREFIX, StrPath, atomic_path
from ctvlp.core.validation import require_format
from ctvlp.errors import InputError, ModelError
from ctvlp.inference.batch.inputs import DETAIL_COLUMNS
from ctvlp.inference.identity import Identity

FORMAT_VERSION = 3
"""Format 1 lacks the `DETAIL_COLUMNS`, and format 2 lacks `date` and `notes`. A missing column reads as blank."""
TEXT_COLUMNS = ("volume", "series", "id", "state", "notes")
"""What is stored with a vector when it is made. `notes` has a note on each line."""
ROWS_PER_GROUP = 8192
FEWEST_MAPPED = 10_000

_FIELDS = {"format_version": int, "identity": dict, "locations": list, "dimension": int}
_PARQUET_OPTIONS = {"use_dictionary": False, "write_statistics": False, "write_page_checksum": True}
_REBUILD = "Restore it from a copy, or make a new index with `ctvlp embed`."


class IndexFolder:
    """An index's files. A writer must hold the lock at `lock_path`."""

    def __init__(self, path: StrPath) -> None:
        self.path = Path(path).expanduser()
        self.record_path = self.path / "index.json"
        self.table_path = self.path / "scans.parquet"
        self.lock_path = self.path / ".lock"
        self.pending = self.path / ".pending"
        self.mapped = self.path / ".mapped"

    def read_record(self) -> dict[str, Any]:
        if not self.record_path.is_file():
            remedy = "Give the --out folder of `ctvlp embed MODEL --data manifest.csv --out INDEX`."
            raise InputError("is not an index" if self.path.exists() else "does not exist", remedy, source=self.path)
        with _reading(self.record_path):
            record = json.loads(self.record_path.read_text(encoding="utf-8"))
        version = record.get("format_version") if isinstance(record, dict) else None
        require_format(version or FORMAT_VERSION, FORMAT_VERSION, self.record_path)
        if version is None or not (
            all(isinstance(record.get(name), kind) for name, kind in _FIELDS.items())
            and "weights" in record["identity"]
            and all(isinstance(location, str) for location in record["locations"])
        ):
            raise InputError("is not the record of a ctvlp index", _REBUILD, source=self.record_path)
        return record

    def write_record(self, identity: Identity, locations: Sequence[str], dimension: int, **more: Any) -> None:
        record = {"format_version": FORMAT_VERSION, "dimension": dimension, "locations": list(locations)}
        with atomic_path(self.record_path, overwrite=True, private=True) as partial:
            partial.write_text(json.dumps(record | {"identity": identity} | more, indent=2) + "\n", encoding="utf-8")

    def require_model(self, identity: Identity, name: str, remedy: str) -> None:
        """Refuse another model than the recorded one. A setting that only one release of ctvlp knows is ignored."""
        recorded = self.read_record()["identity"]
        if differs := next((key for key, value in identity.items() if recorded.get(key, value) != value), None):
            cause = f"was made by another model than {name or 'this one'} (they differ in {differs})"
            raise ModelError(f"{cause}, and their vectors cannot be compared", remedy, source=self.path)

    def parts(self) -> list[Path]:
        """Oldest first."""
        return sorted(self.pending.glob("[0-9]" * 9 + ".parquet"))

    def files(self) -> list[Path]:
        """The files that hold vectors. If a scan is in several, the last one counts."""
        return [self.table_path] * self.table_path.exists() + self.parts()

    def clear_up(self) -> None:
        """Remove what a killed run or a power cut left half written. Those scans are simply encoded again."""
        for partial in (*self.path.glob(f"{PARTIAL_PREFIX}*"), *self.pending.glob(f"{PARTIAL_PREFIX}*")):
            shutil.rmtree(partial) if partial.is_dir() else partial.unlink()
        for part in self.parts():
            try:
                pq.read_table(part, page_checksum_verification=True)
            except (OSError, pa.ArrowException):
                part.unlink()

    def stored(self, *names: str) -> pd.DataFrame:
        """Some of `TEXT_COLUMNS` and the `file` that holds the vector, indexed by each scan's id."""
        frames = [pd.DataFrame(columns=["id", *names, "file"], dtype=str)]
        for path in self.files():
            with _opened(path) as file:
                frames.append(file.read(["id", *names]).to_pandas().assign(file=path.name))
        return pd.concat(frames).drop_duplicates("id", keep="last").set_index("id")

    def add(self, text: Mapping[str, Sequence[str]], vectors: np.ndarray) -> None:
        """Keep these scans in a new part. Any of `TEXT_COLUMNS` that `text` lacks is blank."""
        embedding = pa.FixedSizeListArray.from_arrays(pa.array(vectors.ravel(), pa.float32()), vectors.shape[1])
        columns = {name: text.get(name, [""] * len(vectors)) for name in TEXT_COLUMNS}
        table = pa.table({**columns, "embedding": embedding}, _schema(vectors.shape[1]))
        number = max((int(part.stem) for part in self.parts()), default=0) + 1
        with _writing(self.pending / f"{number:09d}.parquet", table.schema) as writer:
            writer.write_table(table, ROWS_PER_GROUP)

    def merge(self, dropped: Collection[str] = (), details: pd.DataFrame | None = None) -> None:
        """Fold the parts into the table, without the `dropped` ids, holding only a few thousand vectors at once.

        `details` has the `DETAIL_COLUMNS` and any kept columns, by id. Scans that it does not list keep the cells that
        they had. So does a column that it lacks, for each scan that is still the same patient's and study's.
        """
        parts, known = self.parts(), pd.DataFrame(columns=list(DETAIL_COLUMNS), dtype=str)
        if self.table_path.exists():
            with _opened(self.table_path) as file:
                known = _text(file, "id").to_pandas().set_index("id")
        if details is None:
            details = known
        earlier, study = known.reindex(details.index), ["patient", "accession"]
        is_same_study = (earlier[study] == details[study]).all(axis=1)
        details = details.join(earlier[is_same_study].drop(columns=details.columns, errors="ignore"))
        details = pd.concat([details, known[details.index.get_indexer(known.index) < 0]]).fillna("")
        if parts or dropped or not details.loc[known.index].equals(known):
            shutil.rmtree(self.mapped, ignore_errors=True)
            self._rewrite(dropped, details)
        for part in parts:
            part.unlink()
        if self.table_path.exists() and not self._load_mapped():
            self._write_mapped()

    def _rewrite(self, dropped: Collection[str], details: pd.DataFrame) -> None:
        newest = self.stored()["file"].drop(list(dropped), errors="ignore").to_dict()
        schema = _schema(self.read_record()["dimension"], list(details))
        with _writing(self.table_path, schema) as writer:
            for file in self.files():
                for batch in _batches(file):
                    batch = batch.filter([newest.get(key) == file.name for key in batch["id"].to_pylist()])
                    columns = dict.fromkeys(schema.names, pa.repeat("", len(batch)))
                    columns |= dict(zip(batch.schema.names, batch.columns, strict=True))
                    columns |= details.reindex(batch["id"].to_pylist(), fill_value="").to_dict("list")
                    if len(batch):
                        writer.write_batch(pa.record_batch(columns).cast(schema))

    def load(self) -> tuple[pa.Table, np.ndarray]:
        """The table's text, and its vectors as one float32 matrix."""
        if mapped := self._load_mapped():
            return mapped
        dimension = self.read_record()["dimension"]
        with _opened(self.table_path) as file:
            vectors, start = np.empty((file.metadata.num_rows, dimension), np.float32), 0
            for batch in file.iter_batches(ROWS_PER_GROUP // 8, columns=["embedding"]):
                vectors[start : start + len(batch)] = batch[0].flatten().to_numpy().reshape(len(batch), dimension)
                start += len(batch)
            return _text(file, *TEXT_COLUMNS), vectors

    def _mapped_path(self) -> Path:
        table = self.table_path.stat()
        return self.mapped / f"format-{FORMAT_VERSION}-{table.st_size}-{table.st_mtime_ns}"

    def _load_mapped(self) -> tuple[pa.Table, np.ndarray] | None:
        dimension = self.read_record()["dimension"]
        with suppress(OSError, ValueError):
            data = np.asarray(np.memmap(self._mapped_path(), mode="c"))
            if crc32(data[:-4].data) == int.from_bytes(data[-4:].data, "little"):
                stream = pa.BufferReader(pa.py_buffer(data))
                text = pa.ipc.open_stream(stream).read_all()
                return text, data[stream.tell() : -4].view("<f4").reshape(len(text), dimension)
        return None

    def _write_mapped(self) -> None:
        shutil.rmtree(self.mapped, ignore_errors=True)
        with _opened(self.table_path) as table:
            if table.metadata.num_rows < FEWEST_MAPPED:
                return
            text, stream, checksum = _text(table, *TEXT_COLUMNS), pa.BufferOutputStream(), 0
        with pa.ipc.new_stream(stream, text.schema) as writer:
            writer.write_table(text)
        vectors = (batch["embedding"].flatten().to_numpy() for batch in _batches(self.table_path, ["embedding"]))
        with atomic_path(self._mapped_path(), private=True) as partial, partial.open("wb") as file:
            for block in chain([stream.getvalue()], vectors):
                file.write(block)
                checksum = crc32(block, checksum)
            file.write(checksum.to_bytes(4, "little"))


def _schema(dimension: int, more: Sequence[str] = ()) -> pa.Schema:
    text = [(name, pa.string()) for name in (*TEXT_COLUMNS, *more)]
    return pa.schema([*text, ("embedding", pa.list_(pa.float32(), dimension))])


def _text(file: pq.ParquetFile, *names: str) -> pa.Table:
    """These columns, the `DETAIL_COLUMNS`, and those that `keep` added."""
    stored = file.schema_arrow.names
    details = dict.fromkeys([*DETAIL_COLUMNS, *(name for name in stored if name not in (*TEXT_COLUMNS, "embedding"))])
    table = file.read([name for name in (*names, *details) if name in stored])
    for name in {"notes", *details} & {*names, *details} - set(stored):
        table = table.append_column(name, pa.repeat("", len(table)))
    return table.select([*names, *details])


@contextmanager
def _opened(path: Path) -> Iterator[pq.ParquetFile]:
    with _reading(path), pq.ParquetFile(path, page_checksum_verification=True, pre_buffer=False) as file:
        yield file


def _batches(path: Path, columns: list[str] | None = None) -> Iterator[pa.RecordBatch]:
    with _opened(path) as file:
        yield from file.iter_batches(ROWS_PER_GROUP, columns=columns)


@contextmanager
def _reading(path: Path) -> Iterator[None]:
    try:
        yield
    except (OSError, ValueError, LookupError, pa.ArrowException) as error:
        raise InputError(f"cannot be read ({str(error).strip()})", _REBUILD, source=path) from error


@contextmanager
def _writing(path: Path, schema: pa.Schema) -> Iterator[pq.ParquetWriter]:
    """Vectors neither compress nor repeat, so only the text is packed."""
    compression = dict.fromkeys((*TEXT_COLUMNS, *DETAIL_COLUMNS), "zstd")
    with atomic_path(path, overwrite=True, private=True) as partial, partial.open("wb") as file:
        with pq.ParquetWriter(file, schema, compression=compression, **_PARQUET_OPTIONS) as writer:
            yield writer
        file.flush()
        os.fsync(file.fileno())  # the parts are deleted next
