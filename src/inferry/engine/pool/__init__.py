"""The front process's side of workers: starting, watching and replacing them."""
