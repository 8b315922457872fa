"""Results for people: report.html and the tables."""
