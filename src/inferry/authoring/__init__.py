"""What model authors import, and the mapping between type hints and signatures."""
