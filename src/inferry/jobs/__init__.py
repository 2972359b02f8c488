"""Jobs: requests that are stored on disk, and whose results are collected later."""
