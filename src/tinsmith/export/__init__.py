"""`tinsmith export`: turns a checkpoint into a folder that other programs load and share."""
