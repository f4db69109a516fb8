"""The check of a user's quantize function."""
