"""The nodes that operators are lowered to, and the tasks that compute them. No process, thread or clock."""
