from tests.support.graphs import create_directory, prepare_source, small_buffers

__all__ = ["create_directory", "prepare_source", "small_buffers"]
