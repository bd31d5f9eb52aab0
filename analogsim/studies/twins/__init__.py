"""From measurements, of a chip or in files, to a profile that predicts them."""
