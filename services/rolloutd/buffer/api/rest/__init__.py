"""The buffer's HTTP face. Its routes call the same code as gRPC does."""
