"""What the client and both services share. It needs only numpy and protobuf."""
