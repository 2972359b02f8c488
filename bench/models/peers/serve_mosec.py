"""One stage with one worker."""

import os

import functions
import mosec
import numpy as np
from common import arguments, read, write


class Single(mosec.Worker):
    deserialize, serialize = staticmethod(read), staticmethod(write)

    def __init__(self):
        super().__init__()
        self.predict = functions.load(arguments.model)

    def forward(self, data):
        return self.predict(data)[0]


class Batched(Single):
    def forward(self, data):
        if arguments.model == "image":  # Joining these would copy them, which costs more than a call each.
            return [self.predict(each)[0] for each in data]
        return list(self.predict(np.concatenate(data)))


if __name__ == "__main__":
    # By default it listens on every interface. At its end, it waits out the timeout for clients that hung up.
    os.environ.update(MOSEC_ADDRESS="127.0.0.1", MOSEC_PORT=str(arguments.http_port), MOSEC_TIMEOUT="5000")
    server = mosec.Server()
    worker = Batched if arguments.batch_size > 1 else Single
    server.append_worker(worker, max_batch_size=arguments.batch_size, max_wait_time=arguments.wait_ms)
    server.run()
