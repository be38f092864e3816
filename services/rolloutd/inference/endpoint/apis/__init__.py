"""One module for each API. Each only translates, to and from the types of `exchange`."""
