"""The routes that Triton adds to the Open Inference Protocol."""
