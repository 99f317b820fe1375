"""What decides which element comes where: seeds, permutations, blocks and ranks."""
