"""An input file, with everything that the reader of its format needs."""

from collections.abc import Iterator
from functools import cached_property

from bigkge.config.read_options import ReadOptions
from bigkge.readers.batch import ReadReport
from bigkge.readers.column_mapping import ColumnMapper
from bigkge.readers.schema import RecordSchema
from bigkge.readers.text_blocks import TextBlock, count_lines, read_text_blocks
from bigkge.utils.locations import Location


class InputFile:
    """The text is read at most once, because `path` may be a pipe. Format detection uses `first_block`."""

    def __init__(
        self, path: Location, root_path: Location, schema: RecordSchema, options: ReadOptions, report: ReadReport
    ) -> None:
        """`root_path` is the directory that was searched to find the file, or else `path` itself."""
        self.path = path
        self.root_path = root_path
        self.schema = schema
        self.options = options
        self.report = report
        self._blocks = read_text_blocks(path, options.encoding)

    @cached_property
    def column_mapper(self) -> ColumnMapper:
        return ColumnMapper(self.schema, self.options)

    @cached_property
    def first_block(self) -> TextBlock | None:
        """The first block that contains more than white space, if there is one."""
        for block in self._blocks:
            if not block.text.isspace():
                return block
            self.report.count_dropped("empty rows", count_lines(block.text))
        return None

    def iterate_blocks(self) -> Iterator[TextBlock]:
        """Yield `first_block` and all later blocks."""
        if self.first_block is not None:
            yield self.first_block
            yield from self._blocks
