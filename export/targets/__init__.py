"""Files for other runtimes and servers, written from a bundle."""
