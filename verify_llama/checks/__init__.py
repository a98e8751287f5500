"""Each module runs one kind of check and returns CheckResults. None of them writes to a report."""
