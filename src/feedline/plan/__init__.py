"""`Pipeline`, which is a tree of operators, and the compiler that makes a plan of it for each pass."""
