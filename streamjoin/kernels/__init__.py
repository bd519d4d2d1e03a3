"""What compiled code stands on. All use of Numba's private names is here."""
