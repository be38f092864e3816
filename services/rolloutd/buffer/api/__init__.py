"""The buffer's faces: gRPC, REST, the dashboard and the metrics."""
