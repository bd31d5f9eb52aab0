"""Why a network does worse on a chip. Only `networks.py` and `study.py` know what one is."""
