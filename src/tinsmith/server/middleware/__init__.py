"""What every request passes through before its route. `app.py` gives the order."""
