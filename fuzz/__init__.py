"""Coverage-guided fuzzing of every parser written here: `make fuzz`, or `python -m fuzz [--seconds N] [TARGET...]`.

To add a target, write a function of bytes under `@target` in a module that `registry.py` lists.
"""
