"""Commands that work on files, with no running subject."""
