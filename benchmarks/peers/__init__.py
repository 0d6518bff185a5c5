"""These modules prepare, run and compare compile_engine and its peers."""
