"""The decoder, its weights and its noise, the same for every back end."""
