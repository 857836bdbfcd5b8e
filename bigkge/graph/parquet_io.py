"""A dataset's Parquet files, which are written with checksums and verified on every read."""

from collections.abc import Iterable, Sequence
from functools import cached_property
from itertools import chain, pairwise
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import xxhash

from bigkge.graph.manifest import FileChecksums, create_corruption_error
from bigkge.utils.arrays import TEXT, combine_chunks, get_string_buffers, to_numpy


def get_column_ends(metadata: pq.FileMetaData, row_group: int) -> list[int]:
    """Return the file offset at which each column of `row_group` ends."""
    group = metadata.row_group(row_group)
    columns = [group.column(index) for index in range(group.num_columns)]
    return [column.data_page_offset + column.total_compressed_size for column in columns]


def compute_file_checksums(path: Path) -> FileChecksums:
    with path.open("rb") as file:
        metadata = pq.read_metadata(file)
        span_ends = [get_column_ends(metadata, row_group)[-1] for row_group in range(metadata.num_row_groups)]
        span_ends.append(path.stat().st_size)
        file.seek(0)
        checksums = [xxhash.xxh3_64_hexdigest(file.read(stop - start)) for start, stop in pairwise([0, *span_ends])]
    return FileChecksums(span_ends, checksums)


class CheckedParquetWriter:
    """Writes the files of one dataset, and accumulates their checksums and the dataset's fingerprint.

    The fingerprint covers the values, not the files' bytes, which depend on the version of pyarrow.
    """

    def __init__(self, directory: Path) -> None:
        self._directory = directory
        self.file_checksums: dict[str, FileChecksums] = {}
        self.fingerprint = xxhash.xxh3_128()

    def write_file(self, name: str, row_groups: Iterable[pa.Table], rows_per_page: int | None = None) -> None:
        """With `rows_per_page`, each column chunk is one uncompressed page, which `read_plain_columns` requires."""
        path = self._directory / name
        path.parent.mkdir(exist_ok=True)
        options: dict[str, Any] = {"compression": "snappy", "use_dictionary": False, "write_statistics": False}
        if rows_per_page:
            options["compression"] = "none"
            options["max_rows_per_page"] = rows_per_page
            options["data_page_size"] = 8 * rows_per_page + 1024  # large enough never to end a page

        tables = iter(row_groups)
        first_table = next(tables)
        with pa.OSFile(str(path), "wb") as file, pq.ParquetWriter(file, first_table.schema, **options) as writer:
            for table in chain([first_table], tables):
                writer.write_table(table, row_group_size=len(table))
                self._update_fingerprint(name, table)
        self.file_checksums[name] = compute_file_checksums(path)

    def _update_fingerprint(self, name: str, table: pa.Table) -> None:
        self.fingerprint.update(f"{name} {table.column_names} {len(table)}".encode())
        for column in table.columns:
            buffers = get_string_buffers(combine_chunks(column)) if column.type == TEXT else [to_numpy(column)]
            for buffer in buffers:
                self.fingerprint.update(buffer.data)


class CheckedParquetReader:
    """Reads one file, and verifies each span that it reads. It is thread-safe, and keeps no file open."""

    def __init__(self, path: Path, file_checksums: FileChecksums) -> None:
        self._path = path
        self._checksums = file_checksums.checksums
        self._span_offsets = [0, *file_checksums.span_ends]
        self._row_group_count = len(self._checksums) - 1
        if not path.is_file():
            raise create_corruption_error(path, "is missing")
        size = path.stat().st_size
        expected_size = self._span_offsets[-1]
        if size != expected_size:
            raise create_corruption_error(path, f"has {size:,} bytes, not {expected_size:,}")

    def verify_checksums(self) -> None:
        for span in range(len(self._checksums)):
            self._read_span(span)

    def read_table(self, row_groups: Sequence[int] | None = None) -> pa.Table:
        if row_groups is None:
            row_groups = range(self._row_group_count)
        for row_group in row_groups:
            self._read_span(row_group)
        with pq.ParquetFile(pa.OSFile(str(self._path)), metadata=self._metadata, pre_buffer=False) as file:
            return file.read_row_groups(row_groups, use_threads=False)

    def read_plain_columns(self, row_group: int, row_count: int, dtypes: Sequence[str]) -> list[np.ndarray]:
        """Return the columns of a row group that was written with `rows_per_page`, given the type of each.

        Each column is a page header followed by plain values, which are read directly into their array.
        """
        columns = []
        buffers = []
        byte_ranges = pairwise([self._span_offsets[row_group], *self._column_ends[row_group]])
        for (start, stop), dtype in zip(byte_ranges, dtypes, strict=True):
            column = np.empty(row_count, dtype)
            page_header = bytearray(stop - start - column.nbytes)
            columns.append(column)
            buffers += [memoryview(page_header), column.data]
        self._read_span_into(row_group, buffers)
        return columns

    @cached_property
    def _metadata(self) -> pq.FileMetaData:
        footer = self._read_span(self._row_group_count)
        return pq.read_metadata(pa.BufferReader(footer))

    @cached_property
    def _column_ends(self) -> list[list[int]]:
        return [get_column_ends(self._metadata, row_group) for row_group in range(self._row_group_count)]

    def _get_span_size(self, span: int) -> int:
        return self._span_offsets[span + 1] - self._span_offsets[span]

    def _read_span(self, span: int) -> memoryview:
        buffer = np.empty(self._get_span_size(span), np.uint8).data
        self._read_span_into(span, [buffer])
        return buffer

    def _read_span_into(self, span: int, buffers: list[memoryview]) -> None:
        """Read one span into `buffers`, whose total size is the span's, and verify its checksum."""
        try:
            with self._path.open("rb") as file:
                file.seek(self._span_offsets[span])
                byte_count = sum(file.readinto(buffer) for buffer in buffers)
        except FileNotFoundError:
            raise create_corruption_error(self._path, "is missing") from None
        checksum = xxhash.xxh3_64()
        for buffer in buffers:
            checksum.update(buffer)
        if byte_count != self._get_span_size(span) or checksum.hexdigest() != self._checksums[span]:
            raise create_corruption_error(self._path, "fails its checksum")
