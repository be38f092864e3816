"""Groups from outside producers: `checks` validates them, and `intake` filters and stores them."""
