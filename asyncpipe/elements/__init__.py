"""What is done to elements themselves: grouping, collating, padding and copying."""
