"""The manifest: a dataset's format version, sizes, checksums and source."""

from pathlib import Path

import msgspec
import xxhash

from bigkge.errors import CorruptDataError, InputError

MANIFEST_FILE = "dataset.json"
DATASET_FORMAT_VERSION = 2
FIRST_WEIGHTED_FORMAT_VERSION = 2  # a dataset of an earlier version was read without its source's weight column


class FileChecksums(msgspec.Struct):
    """The byte spans that cover one Parquet file: one for each row group, then one for the footer."""

    span_ends: list[int] = msgspec.field(name="ends")
    checksums: list[str]


class SplitSummary(msgspec.Struct):
    """The sizes of a split.

    triple_count: the triples that training or link prediction uses.
    negative_count: the rows labelled false.
    in_train_count: the positive rows that are training triples too.
    untrained_count: those of `triple_count` with an entity or relation that no training triple has.
    """

    triple_count: int = msgspec.field(name="triples")
    is_labelled: bool = msgspec.field(name="labelled", default=False)
    negative_count: int = msgspec.field(name="false", default=0)
    in_train_count: int = msgspec.field(name="in_train", default=0)
    untrained_count: int = msgspec.field(name="untrained", default=0)


class WeightSummary(msgspec.Struct):
    """The weights of the training triples."""

    minimum: float
    maximum: float
    mean: float
    zero_count: int = msgspec.field(name="zeros")

    def format_range(self) -> str:
        zeros = f"; {self.zero_count:,} triples have weight 0" if self.zero_count else ""
        return f"from {self.minimum:g} to {self.maximum:g}, mean {self.mean:.3g}{zeros}"


class Manifest(msgspec.Struct):
    """The contents of dataset.json. graph/source_signature.py defines `source_signature` and `source_hash`."""

    fingerprint: str
    source_signature: str = msgspec.field(name="source_stamp")
    entity_count: int = msgspec.field(name="entities")
    relation_count: int = msgspec.field(name="relations")
    window_size: int = msgspec.field(name="window")
    splits: dict[str, SplitSummary]
    untrained_entity_count: int = msgspec.field(name="untrained_entities")
    hubs: list[tuple[str, int]]  # the names and degrees of the entities with the highest degrees
    dropped: dict[str, int]  # row counts by reason
    notes: list[str]
    files: dict[str, FileChecksums] = msgspec.field(name="parts")
    source_hash: str | None = None
    weights: WeightSummary | None = None  # None if the triples have no weights


class Envelope(msgspec.Struct):
    """The outer JSON object, which is the same in every format version."""

    format_version: int
    checksum: str  # of format_version and content
    content: msgspec.Raw


def create_corruption_error(path: Path, cause: str) -> CorruptDataError:
    return CorruptDataError(
        f"{path} {cause}: the dataset is corrupt. Restore the file from a backup, or rename the dataset's directory "
        "and prepare it again by repeating the command that created it"
    )


def encode_envelope(format_version: int, content: bytes) -> bytes:
    checksum = xxhash.xxh3_64_hexdigest(b"%d %b" % (format_version, content))
    return msgspec.json.encode(Envelope(format_version, checksum, msgspec.Raw(content)))


def write_manifest(manifest: Manifest, directory: Path) -> None:
    content = msgspec.json.encode(manifest)
    (directory / MANIFEST_FILE).write_bytes(encode_envelope(DATASET_FORMAT_VERSION, content))


def read_manifest(directory: Path) -> tuple[int, Manifest]:
    """Return the dataset's format version and its manifest."""
    path = directory / MANIFEST_FILE
    try:
        file_bytes = path.read_bytes()
        envelope = msgspec.json.decode(file_bytes, type=Envelope)
        if file_bytes != encode_envelope(envelope.format_version, bytes(envelope.content)):
            raise create_corruption_error(path, "fails its checksum")
        if not 1 <= envelope.format_version <= DATASET_FORMAT_VERSION:
            raise InputError(
                f"{directory} has dataset format {envelope.format_version}, and this bigkge reads formats "
                f"1 to {DATASET_FORMAT_VERSION}: upgrade bigkge, or prepare the source with another --out"
            )
        return envelope.format_version, msgspec.json.decode(envelope.content, type=Manifest)
    except FileNotFoundError:
        raise create_corruption_error(path, "is missing") from None
    except msgspec.DecodeError, UnicodeDecodeError:
        raise create_corruption_error(path, "cannot be parsed") from None
