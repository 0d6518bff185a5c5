"""The scheduler decides what each step computes. It is pure Python: nothing here imports torch."""
