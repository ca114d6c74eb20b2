"""TVM's runtime as an engine. `contents` and `signatures` read a library without it."""
