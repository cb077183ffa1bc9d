"""The Tinker API over HTTP. It translates and keeps no model state."""
