"""A tool is a function with type hints and a docstring, from which the model gets its schema."""

PRICES = {"kettle": 37, "lamp": 24, "chair": 86, "rug": 59}


def price(item: str) -> int:
    """Looks up the price of one item, in euros.

    Args:
        item: Its name, in the singular.
    """
    if item not in PRICES:
        raise ValueError(f"the shop sells only {', '.join(PRICES)}")
    return PRICES[item]
