"""How stages read what they have in common: from the store, and from outside it."""
