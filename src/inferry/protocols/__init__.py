"""The routes of each protocol. They translate, and leave scheduling to the engine."""
