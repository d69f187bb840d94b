"""Services: a pipeline that callers await, one request each."""
