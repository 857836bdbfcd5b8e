"""Recognition of the formats that are not read, so that they are rejected by name and never parsed as delimited text.

Content decides wherever the format has a signature, because a TSV file may be named `.xls` or `.owl`.
"""

import re
from typing import NamedTuple

from bigkge.errors import InputError
from bigkge.readers.schema import TRIPLE_SCHEMA, RecordSchema
from bigkge.utils.formatting import escape_control_characters
from bigkge.utils.locations import Location

ZIP_MAGIC = b"PK\x03\x04"
SIGNATURE_BYTES = 1 << 12

CONVERT = "convert it to TSV, CSV, JSON Lines or Parquet"
CONVERT_RDF = "convert it to Turtle or N-Triples"
CONVERT_JSON = 'write it as JSON Lines, with one object such as {"head": ..., "relation": ..., "tail": ...} per line'
SAVE_AS_CSV = "save the sheet as CSV"
EXTRACT = "extract it first"


class UnsupportedFormat(NamedTuple):
    description: str
    remedy: str
    signature: bytes | None = None  # a pattern for the start of the content
    suffixes: tuple[str, ...] = ()  # for a variant without a signature

    def create_error(self, path: Location) -> InputError:
        return InputError(f"{escape_control_characters(path)} is {self.description}, which is not read; {self.remedy}")

    def matches_content(self, content: bytes) -> bool:
        return self.signature is not None and re.match(self.signature, content[:SIGNATURE_BYTES], re.S) is not None


JSON_DOCUMENT = UnsupportedFormat("a JSON document", CONVERT_JSON, rb"\s*\{\s*[\r\n]\s*\"")
JSON_LD = UnsupportedFormat("JSON-LD", CONVERT_RDF, rb"\s*[\[{].*\"@(?:context|graph)\"\s*:", (".jsonld",))
PICKLE = UnsupportedFormat("a Python pickle", CONVERT, rb"\x80[\x02-\x05]", (".pkl", ".pickle", ".pckl", ".joblib"))

BINARY_FORMATS = (
    PICKLE,
    UnsupportedFormat("an Excel workbook (xls) or another OLE document", SAVE_AS_CSV, rb"\xd0\xcf\x11\xe0"),
    UnsupportedFormat("a tar archive", EXTRACT, rb".{257}ustar(?:\0|  \0)"),
    UnsupportedFormat("a 7z archive", EXTRACT, rb"7z\xbc\xaf\x27\x1c"),
    UnsupportedFormat("a RAR archive", EXTRACT, rb"Rar!\x1a\x07"),
    UnsupportedFormat("an empty zip archive", "give a file of triples", rb"PK\x05\x06"),
    UnsupportedFormat("a zip archive inside an archive, a compressed file or a pipe", EXTRACT, ZIP_MAGIC),
    UnsupportedFormat("Parquet inside a compressed file or a pipe", "give the Parquet file itself", rb"PAR1\x15"),
    UnsupportedFormat("an LZ4 file", "decompress it first", rb"\x04\x22\x4d\x18"),
    UnsupportedFormat("a Unix compress (.Z) file", "decompress it first", rb"\x1f\x9d"),
    UnsupportedFormat("a Brotli or Snappy file", "decompress it first", None, (".br", ".snappy")),
    UnsupportedFormat("an Arrow IPC (Feather) file", CONVERT, rb"ARROW1\0|FEA1.{0,8}\0|\xff{4}"),
    UnsupportedFormat("an Avro file", CONVERT, rb"Obj\x01"),
    UnsupportedFormat("an ORC file", CONVERT, None, (".orc",)),
    UnsupportedFormat("a NumPy array (npy)", CONVERT, rb"\x93NUMPY"),
    UnsupportedFormat("an HDF5 file", CONVERT, rb"\x89HDF\r\n"),
    UnsupportedFormat("a SQLite database", CONVERT, rb"SQLite format 3\0"),
    UnsupportedFormat("a DuckDB database", CONVERT, rb".{8}DUCK.\0"),
    UnsupportedFormat("an R data file", CONVERT, None, (".rds", ".rdata", ".rda")),
    UnsupportedFormat("a MATLAB file", CONVERT, rb"MATLAB \d\.\d MAT-file"),
    UnsupportedFormat("an HDT file", CONVERT_RDF, rb"\$HDT\x01"),
    UnsupportedFormat("a PDF document", CONVERT, rb"%PDF-\d"),
)

XML_START = rb"\s*(?=<\?xml\s|<!--|<!DOCTYPE\s|<[\w:]+\s+[\w:]+=[\"']|<(?:graphml|gexf|rdf:RDF)>)"
JSON_STRING = rb'"(?:[^"\\\r\n]|\\.)*"'
# The first match is used.
TEXT_FORMATS = (
    UnsupportedFormat(
        "a Git LFS pointer",
        "download the file that it refers to with `git lfs pull`",
        rb"version https://git-lfs\.github\.com/spec/",
    ),
    UnsupportedFormat("a git-annex pointer", "download the file with `git annex get`", rb"/annex/objects/\S+\s*\Z"),
    UnsupportedFormat("RDF/XML", CONVERT_RDF, XML_START + rb".*<rdf:RDF\b"),
    UnsupportedFormat("GraphML", CONVERT, XML_START + rb".*<graphml\b"),
    UnsupportedFormat("GEXF", CONVERT, XML_START + rb".*<gexf\b"),
    UnsupportedFormat(
        "an HTML page", "download the raw file instead", rb"(?i)\s*(?:<!DOCTYPE html|<html>\s*<|<html \w+=)"
    ),
    UnsupportedFormat("an XML document", CONVERT, XML_START),
    JSON_LD,
    UnsupportedFormat(
        "a JSON array",
        CONVERT_JSON,
        rb"\s*\[[\s\[]*(?:\{\s*%b\s*:|%b\s*,|-?\d+(?:\s*,\s*-?\d+)+\s*\]\s*(?:[\[\]]|,\s*\[|\Z))"
        % (JSON_STRING, JSON_STRING),
    ),
    JSON_DOCUMENT,
    UnsupportedFormat("GML", CONVERT, rb"(?:Creator [^\n]*\n)?\s*graph\s*\[\s*[\r\n]", (".gml",)),
    UnsupportedFormat("Graphviz DOT", CONVERT, rb"\s*(?:strict )?(?:di)?graph(?: \S+)?\s*\{\s", (".dot", ".gv")),
    UnsupportedFormat("a Pajek network", CONVERT, rb"(?i)\s*\*vertices +\d"),
    UnsupportedFormat("a Matrix Market file", CONVERT, rb"%%MatrixMarket"),
    UnsupportedFormat("an OBO ontology", CONVERT_RDF, rb"format-version: \d", (".obo",)),
    UnsupportedFormat("OWL in functional syntax", CONVERT_RDF, rb"\s*Prefix\(\w*:=<", (".ofn",)),
    UnsupportedFormat("a SQL or Cypher script", CONVERT, None, (".sql", ".cypher", ".cql")),
    UnsupportedFormat("a YAML document", CONVERT, None, (".yaml", ".yml")),
    UnsupportedFormat("a Markdown document", CONVERT, None, (".md",)),
)
TAB_SEPARATED_PATTERN = re.compile(rb"[^\t\r\n]*[^\s]\t[^\t\r\n]+(?:\t[^\t\r\n]*)*[\r\n]")

# Formats that are zip archives. The signature is a pattern for the name of a member.
ARCHIVE_FORMATS = (
    UnsupportedFormat("an Excel workbook (xlsx)", SAVE_AS_CSV, rb"xl/workbook\."),
    UnsupportedFormat("an Office document", CONVERT, rb"\[Content_Types\]\.xml\Z"),
    UnsupportedFormat("an OpenDocument file (ods)", SAVE_AS_CSV, rb"META-INF/manifest\.xml\Z"),
    UnsupportedFormat("a PyTorch pickle", CONVERT, rb"[^/]+/byteorder\Z"),
)


def reject_unsupported_binary(path: Location, content: bytes) -> None:
    """`content` is the start of the file, after decompression."""
    _reject_by_signature(path, content, BINARY_FORMATS)


def reject_unsupported_text(path: Location, text: bytes) -> None:
    """`text` is the start of the file, in UTF-8. A name in a TSV file may look like the start of any format."""
    if not TAB_SEPARATED_PATTERN.match(text, endpos=SIGNATURE_BYTES):
        _reject_by_signature(path, text, TEXT_FORMATS)


def reject_unsupported_suffix(path: Location, suffix: str) -> None:
    for file_format in (*BINARY_FORMATS, *TEXT_FORMATS):
        if suffix in file_format.suffixes:
            raise file_format.create_error(path)


def reject_unsupported_archive(path: Location, member_names: list[str]) -> None:
    for file_format in ARCHIVE_FORMATS:
        if any(file_format.matches_content(name.encode()) for name in member_names):
            raise file_format.create_error(path)


def require_triple_roles(path: Location, description: str, schema: RecordSchema) -> None:
    """Reject a format that holds only triples if `schema` needs another column."""
    for role in schema.required_roles:
        if role not in TRIPLE_SCHEMA.roles:
            raise InputError(
                f"{escape_control_characters(path)} is {description}, which has no {role} column; {CONVERT}"
            )


def _reject_by_signature(path: Location, content: bytes, file_formats: tuple[UnsupportedFormat, ...]) -> None:
    for file_format in file_formats:
        if file_format.matches_content(content):
            raise file_format.create_error(path)
