"""What a process leaves for later ones: measurements, and notes of the tries that may have killed it."""
