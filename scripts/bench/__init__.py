"""The benchmarks: `make bench` and `make sweep`."""
