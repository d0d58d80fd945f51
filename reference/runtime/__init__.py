"""What a rank needs from its machine, its launcher and the other ranks."""
