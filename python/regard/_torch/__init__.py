"""All that imports torch, apart from the public adapters. It is loaded once a caller has."""
