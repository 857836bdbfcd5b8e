"""Reading N-Triples, N-Quads, Turtle and TriG. A name is an IRI without its angle brackets, or `_:label`."""

import io
import re
from collections.abc import Buffer, Callable, Iterable, Iterator
from functools import partial
from itertools import batched

import xxhash
lazy import pyoxigraph as rdf

from bigkge.errors import InputError
from bigkge.readers.batch import RecordColumns, RecordTask
from bigkge.readers.input_file import InputFile
from bigkge.readers.text_blocks import TextBlock, count_lines, strip_compression_suffix
from bigkge.readers.unsupported_formats import require_triple_roles
from bigkge.readers.validation import RowLocator, validate_columns
from bigkge.utils.arrays import create_string_array
from bigkge.utils.formatting import escape_control_characters, format_location

NTRIPLES_SUFFIXES = (".nt", ".ntriples")
NQUADS_SUFFIXES = (".nq", ".nquads")
TURTLE_SUFFIXES = (".ttl", ".turtle", ".trig", ".n3")
RDF_SUFFIXES = (*NTRIPLES_SUFFIXES, *NQUADS_SUFFIXES, *TURTLE_SUFFIXES)
MAX_CAUSE_LENGTH = 200
BATCH_STATEMENTS = 1 << 16
LEADING_COMMENTS = rb"(?:\s|#[^\r\n]*)*+"
FIRST_STATEMENT_PATTERN = re.compile(
    LEADING_COMMENTS + rb"(?:<[^>\s]*>|_:\S+)[ \t]+"  # subject
    rb"<[^>\s]*>[ \t]+"  # predicate
    rb"[<_\"][^\r\n]*\.[ \t]*[\r\n]"  # object
)
DIRECTIVE_PATTERN = re.compile(LEADING_COMMENTS + rb"(?i:@?prefix\s+\S*:\s*<|@base\s*<|base +<[^>\s]*>\s*[\r\n])")
# The parser labels a node such as `[]` with a random 128-bit number. A file may contain such labels too.
RANDOM_LABEL = r"_:[0-9a-f]{20,32}\b"
RANDOM_LABEL_PATTERN = re.compile(RANDOM_LABEL)
RANDOM_LABEL_BYTES_PATTERN = re.compile(RANDOM_LABEL.encode())


def is_turtle(file: InputFile) -> bool:
    if file.first_block is None:
        return False
    has_suffix = strip_compression_suffix(file.path).suffix in TURTLE_SUFFIXES
    return has_suffix or DIRECTIVE_PATTERN.match(file.first_block.text) is not None


def is_line_based_rdf(file: InputFile) -> bool:
    """--columns and --separator imply delimited text."""
    has_layout_flag = file.schema.accepts_columns_flag and (file.options.columns or file.options.separator)
    if has_layout_flag or file.first_block is None:
        return False
    has_suffix = strip_compression_suffix(file.path).suffix in (*NTRIPLES_SUFFIXES, *NQUADS_SUFFIXES)
    return has_suffix or FIRST_STATEMENT_PATTERN.match(file.first_block.text) is not None


def iterate_line_based_tasks(file: InputFile) -> Iterator[RecordTask]:
    require_triple_roles(file.path, "RDF", file.schema)
    return (partial(_parse_block, file, block) for block in file.iterate_blocks())


def iterate_turtle_tasks(file: InputFile) -> Iterator[RecordTask]:
    """A statement depends on the directives before it, so the calling thread parses the file."""
    require_triple_roles(file.path, "RDF", file.schema)
    stream = TurtleStream(file.iterate_blocks())
    first_statement_number = 1
    try:
        # TriG is Turtle with named graphs.
        statements = rdf.parse(io.BufferedReader(stream), rdf.RdfFormat.TRIG, lenient=True)
        for batch in batched(statements, BATCH_STATEMENTS, strict=False):
            names = StatementNames(file, batch, stream.get_blank_node_name)
            yield partial(names.create_columns, partial(_locate_statement, file, first_statement_number))
            first_statement_number += len(batch)
    except SyntaxError as error:
        raise _create_syntax_error(file, error, 1, "Turtle") from None


class StatementNames:
    """The names in the statements whose object is an entity. Graph names are ignored."""

    def __init__(
        self, file: InputFile, statements: Iterable[rdf.Quad], get_blank_node_name: Callable[[object], str]
    ) -> None:
        self._file = file
        heads = []
        relations = []
        tails = []
        self._statement_indices = []  # of the statements that are kept
        literal_count = 0
        statement_count = 0
        for statement in statements:
            tail = statement.object
            if isinstance(tail, rdf.Literal):
                literal_count += 1
            elif not isinstance(tail, rdf.Triple):
                head = statement.subject
                heads.append(head.value if isinstance(head, rdf.NamedNode) else get_blank_node_name(head))
                relations.append(statement.predicate.value)
                tails.append(tail.value if isinstance(tail, rdf.NamedNode) else get_blank_node_name(tail))
                self._statement_indices.append(statement_count)
            statement_count += 1
        self.statement_count = statement_count
        self._names_by_role = {"head": heads, "relation": relations, "tail": tails}
        file.report.count_dropped("statements whose object is a literal", literal_count)
        file.report.count_dropped("statements whose object is a triple", statement_count - literal_count - len(heads))

    def create_columns(self, locate_statement: RowLocator) -> RecordColumns:
        def locate_row(row_index: int) -> str:
            return locate_statement(self._statement_indices[row_index])

        columns = {role: create_string_array(names) for role, names in self._names_by_role.items()}
        return validate_columns(columns, locate_row, self._file.options, self._file.report)


class TurtleStream(io.RawIOBase):
    """The text of `blocks` as a binary stream. It also gives reproducible names to the nodes that have no label."""

    def __init__(self, blocks: Iterator[TextBlock]) -> None:
        self._blocks = blocks
        self._current_text = io.BytesIO()
        self._file_hash = ""  # distinguishes the unlabelled nodes of different files
        self._written_labels: set[bytes] = set()  # those in the file that look random
        self._number_by_label: dict[str, int] = {}

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Buffer) -> int:
        byte_count = self._current_text.readinto(buffer)
        if byte_count:
            return byte_count
        block = next(self._blocks, None)
        if block is None:
            return 0
        self._file_hash = self._file_hash or xxhash.xxh3_64_hexdigest(b"\n".join(block.text.splitlines()))
        self._written_labels.update(RANDOM_LABEL_BYTES_PATTERN.findall(block.text))
        self._current_text = io.BytesIO(block.text)
        return self._current_text.readinto(buffer)

    def get_blank_node_name(self, node: object) -> str:
        label = str(node)
        if not RANDOM_LABEL_PATTERN.fullmatch(label) or label.encode() in self._written_labels:
            return label
        number = self._number_by_label.setdefault(label, len(self._number_by_label))
        return f"_:{self._file_hash}-{number}"


def _parse_block(file: InputFile, block: TextBlock) -> RecordColumns:
    suffix = strip_compression_suffix(file.path).suffix
    try:
        # N-Quads is N-Triples with an optional graph name. Public dumps contain invalid IRIs, which are valid names.
        names = StatementNames(file, rdf.parse(block.text, rdf.RdfFormat.N_QUADS, lenient=True), str)
    except SyntaxError as error:
        format_name = "N-Quads" if suffix in NQUADS_SUFFIXES else "N-Triples"
        raise _create_syntax_error(file, error, block.first_line_number, format_name) from None
    file.report.count_dropped("comments and empty lines", count_lines(block.text) - names.statement_count)

    def locate_statement(statement_index: int) -> str:
        numbered_lines = enumerate(block.text.splitlines(), block.first_line_number)
        statement_line_numbers = [number for number, line in numbered_lines if line.strip()[:1] not in (b"", b"#")]
        return format_location(file.path, statement_line_numbers[statement_index])

    return names.create_columns(locate_statement)


def _locate_statement(file: InputFile, first_statement_number: int, statement_index: int) -> str:
    return f"{escape_control_characters(file.path)}, statement {first_statement_number + statement_index}"


def _create_syntax_error(file: InputFile, error: SyntaxError, first_line_number: int, format_name: str) -> InputError:
    location = format_location(file.path, first_line_number + (error.lineno or 1) - 1)
    cause = error.msg.split(": ", 1)[-1][:MAX_CAUSE_LENGTH]
    if "No scheme found" in cause:
        cause += "; declare a base IRI in the first line, as in `@base <http://example.org/> .`"
    return InputError(f"{location}: not {format_name}: {escape_control_characters(cause)}")
