"""`train --init`: filling the tables from an earlier model or a file of vectors, matched by name."""
