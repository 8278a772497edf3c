"""The steps of a graph network between its matrix products, fused on a GPU. Tensors are (rows, batch, width)."""
