"""Why a network does worse on a chip. Only a `Subject` knows what kind of network it is."""
