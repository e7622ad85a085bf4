"""One module for each back end, and `registry`, which chooses among them."""
