"""What the front process and a worker process share: the messages, their channel, and shared memory."""
