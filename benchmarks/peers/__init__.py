"""How each peer is used. Some of these modules import a framework, so only that peer's own process loads them."""
