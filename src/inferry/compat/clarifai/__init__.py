"""Clarifai's API, and the hub that runners connect to. Only `routes` may be imported without the `clarifai` extra."""
