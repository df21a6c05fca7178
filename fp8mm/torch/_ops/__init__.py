"""The operators, their gradients, and the functions that call them."""
