"""The types that every other part shares. Imports nothing of ours."""
