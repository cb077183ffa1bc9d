"""The routes of the Tinker API and of the dashboard, in a module for each subject."""
