"""Benchmarks. Run each as `python -m ringmill.scripts.bench.NAME`; docs/performance.md has the method."""
