"""What both services need to listen: ports, tokens and TLS."""
