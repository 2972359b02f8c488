"""Clarifai's API, and the hub that runners dial. Only `routes` may be imported without the `clarifai` extra."""
