"""How the ops of each input dialect are legalized."""
