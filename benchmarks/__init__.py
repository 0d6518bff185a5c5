"""Speed and memory, beside peers and the machine's limits in one run. docs/performance.md has the method."""
