"""Read measurement files as labs save them."""
