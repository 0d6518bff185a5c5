"""This package reads and checks fine-tunes as PEFT saves them, and packs them for the kernels.

All of it runs in the caller's thread.
"""
