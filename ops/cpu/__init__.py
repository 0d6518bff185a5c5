"""The C++ kernels in csrc/ are built, loaded and called from here."""
