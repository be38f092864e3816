"""The buffer's gRPC face."""
