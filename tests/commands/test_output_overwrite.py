"""No command's --out replaces a file that the command reads."""

from pathlib import Path

import numpy as np
import pytest

from bigkge import export, predict, score
from bigkge.errors import InputError
from tests.support.exports import write_test_export

QUERY = ["--head=e0", "--relation=r0", "--keep-known"]
LABELS = "e1\tone\n"


@pytest.mark.parametrize(
    ("command", "arguments", "contents"),
    [
        (predict, [*QUERY, "--candidates=in.relations.tsv", "--out=in.relations.tsv"], "e1\n"),
        (predict, [*QUERY, "--labels=in.relations.tsv", "--out=in.relations.tsv"], LABELS),
        (score, ["triples.tsv", "--labels=in.relations.tsv", "--out=in.relations.tsv"], LABELS),
        (export, ["--labels=in.relations.tsv", "--out=in.relations.tsv", "--overwrite"], LABELS),
        (export, ["--labels=in.relations.tsv", "--out=in.tsv", "--overwrite"], LABELS),
    ],
)
def test_output_does_not_replace_candidates_or_labels(tmp_path, monkeypatch, command, arguments, contents):
    monkeypatch.chdir(tmp_path)
    export_path = write_test_export(tmp_path / "model.zarr", np.eye(4, dtype=np.float32))
    Path("triples.tsv").write_text("e0\tr0\te1\n")
    input_path = Path("in.relations.tsv")
    input_path.write_text(contents)
    with pytest.raises(InputError, match="would overwrite the input"):
        command.main([str(export_path), *arguments])
    assert input_path.read_text() == contents
