"""A folder in, a table out: running any pipeline over many scans, past bad ones, and resumably."""
