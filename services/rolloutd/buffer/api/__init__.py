"""The buffer's gRPC and HTTP faces."""
