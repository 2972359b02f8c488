"""The routes of the console, whose page is in `inferry/console`. They are for that page alone, and may change."""
