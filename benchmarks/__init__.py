"""Speed and quality benchmarks against peer libraries. Run `python -m benchmarks --help`."""
