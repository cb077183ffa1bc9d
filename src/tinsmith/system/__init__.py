"""What any program needs of its machine: processes, sockets, files, tasks and plug-ins."""
