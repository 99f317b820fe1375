"""Messages between the user's process and a worker, with large arrays in shared memory."""
