"""Readers that turn files, data sets and generated tasks into `Record`s, one for each row."""
