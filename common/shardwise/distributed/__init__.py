"""Communication between ranks, and how a batch is shared among them."""
