"""This package reads quantized weights as they are published, and quantizes others. It imports no quantizer."""
