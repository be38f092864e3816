"""Generated gRPC stubs. Edit the files under `proto/` and run `make proto`."""
