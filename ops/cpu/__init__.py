"""This package builds, loads and calls the C++ kernels in csrc/."""
