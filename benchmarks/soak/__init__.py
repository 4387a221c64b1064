"""Mixed traffic against an HTTP and a gRPC server, on loopback: `python -m benchmarks.soak`.

It exits with status 1 unless every request ends exactly once, each whole reply equals that of the
same request run alone, memory stays flat, and the servers end up idle and stop cleanly.
"""
