"""Where tasks run: inline, on threads or in processes, behind one small interface."""
