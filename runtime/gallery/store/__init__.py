"""The gallery's SQLite file. No module outside this package contains SQL."""
