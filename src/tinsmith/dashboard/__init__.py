"""The web page, and what it reads from run folders. A server's own data is in `server/routes/dashboard.py`."""
