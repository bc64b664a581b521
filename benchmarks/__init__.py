"""Speed and memory, measured. Each folder is one subject; see docs/performance.md."""
