"""The code that runs in a worker process: its main loop, and the executors that call the model."""
