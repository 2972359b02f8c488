"""TensorFlow Serving: the metadata and the version statuses that its REST API adds to `/v1`."""
