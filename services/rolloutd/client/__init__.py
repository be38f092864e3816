"""What a training job imports. It needs only grpcio, protobuf and numpy."""

from rolloutd.client.client import Client

__all__ = ["Client"]
