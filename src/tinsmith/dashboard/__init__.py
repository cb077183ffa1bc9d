"""The dashboard's web page, and the data that it reads from run folders.

A Tinker server shows the same page, with data from routes of its own in the `server` package.
"""
