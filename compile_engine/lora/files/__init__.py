"""An adapter's files are read and checked here, as PEFT or llama.cpp saved them."""
