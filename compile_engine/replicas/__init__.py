"""This package implements data parallelism: it runs whole engines as Ray actors, behind one client."""
