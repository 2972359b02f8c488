"""Object storage: URLs, listings, checked downloads, uploads and the download cache. It knows no model."""
