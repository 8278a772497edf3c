"""The prepared loader: order, this rank's part of each batch, collation and worker processes."""
