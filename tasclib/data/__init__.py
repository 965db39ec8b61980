"""Images on disk: finding, decoding and downloading them, and the benchmarks that they make up."""
