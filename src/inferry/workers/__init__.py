"""Worker processes: the child's loop, the channel to it and the memory it shares with the front."""
