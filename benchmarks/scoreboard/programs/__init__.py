"""Scripts around packages whose training loops are functions. They know nothing of autofit."""
