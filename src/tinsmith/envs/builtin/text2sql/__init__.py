"""The `text2sql` environment, which compares the results of SQLite queries."""
