"""A backend that has only some ops. The program runs on `cpu`, and calls the backend for each group of them."""
